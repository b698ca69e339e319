"""What every served page has around it."""

import time
from dataclasses import dataclass, field
from typing import Any

from laggard.report.pages.links import SiteLinks
from laggard.report.pages.page import render
from laggard.report.pages.served.assets import assets


@dataclass(frozen=True)
class Site:
    links: SiteLinks
    # Why the server is not keeping up; every page says so.
    problems: list[str] = field(default_factory=list)

    def page(self, template: str, /, **values: Any) -> bytes:
        return render(
            f"served/{template}",
            links=self.links,
            problems=self.problems,
            assets=assets(),
            now_s=time.time(),
            **values,
        )

    def part(self, template: str, data: Any = None, /, **values: Any) -> bytes:
        """A piece of a page, with what its charts draw."""
        return render("served/part.html", inner=template, data=data, links=self.links, **values)

    def message(self, title: str, text: str) -> bytes:
        return self.page("message.html", title=title, text=text)
