"""Where a page's links lead: to other pages of a server, or to places in one file."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlencode

# A browser reads "." and ".." in a path as folders, however they are escaped.
_DOTS = re.compile(r"~*\.{1,2}")


def path_segment(name: str) -> str:
    return f"~{name}" if _DOTS.fullmatch(name) else quote(name, safe="", errors="replace")


def name_in(segment: str) -> str:
    """The inverse of `path_segment`."""
    name = unquote(segment)
    return name.removeprefix("~") if _DOTS.fullmatch(name) else name


class FileLinks:
    """A file holds one job, and has no page for a host."""

    served = False

    def step(self, job: str, step: int) -> str:
        return f"#step-{step}"

    def rank(self, job: str, rank: int) -> str:
        return f"#rank-{rank}"

    def host(self, host: str) -> None:
        return None


@dataclass(frozen=True)
class SiteLinks:
    """`base` is what comes before a route: nothing, a proxy's path, or a whole URL."""

    base: str = ""
    served = True

    def home(self, **query: object) -> str:
        return f"{self.base}/{_query(query)}"

    def hosts(self, **query: object) -> str:
        return f"{self.base}/hosts{_query(query)}"

    def job(self, job: str) -> str:
        return f"{self.base}/jobs/{path_segment(job)}"

    def job_json(self, job: str) -> str:
        return f"{self.base}/api/jobs/{path_segment(job)}"

    def step(self, job: str, step: int) -> str:
        return f"{self.job(job)}/steps/{step}"

    def rank(self, job: str, rank: int) -> str:
        return f"{self.job(job)}/ranks/{rank}"

    def host(self, host: str) -> str:
        return f"{self.base}/hosts/{path_segment(host)}"

    def asset(self, name: str) -> str:
        return f"{self.base}/static/{name}"


def _query(values: dict[str, object]) -> str:
    given = {name: value for name, value in values.items() if value}
    return f"?{urlencode(given)}" if given else ""
