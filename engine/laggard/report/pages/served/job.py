"""A job, one of its steps and one of its ranks."""

from dataclasses import dataclass

import polars as pl

from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis
from laggard.analysis.expired import expiry_note
from laggard.analysis.overview.attempts import attempt_history
from laggard.analysis.overview.job import (
    JobCharts,
    job_charts,
    job_costs,
    sees_own_time,
    timelines_of,
)
from laggard.analysis.overview.rank import rank_profile
from laggard.analysis.overview.summary import Zoom
from laggard.analysis.step.story import step_story
from laggard.analysis.step.timeline import StepTimeline
from laggard.analysis.step_matrix import read_steps
from laggard.errors import LaggardError
from laggard.lake import StoredJob
from laggard.operations.fleet.live import JobRow
from laggard.report.pages import job_sections
from laggard.report.pages.served.frame import Site
from laggard.simulate.advice.ranking import advise
from laggard.simulate.advice.remedy import Facts

_RANKS_LISTED = 16
_ROWS_SHOWN = 16


class NotFoundError(LaggardError):
    """An address names a job, step, rank or host that there is none of."""


def undiagnosed_page(site: Site, row: JobRow) -> bytes:
    return site.page("undiagnosed.html", row=row)


@dataclass(frozen=True)
class JobPages:
    site: Site
    row: JobRow
    job: StoredJob
    diagnosis: Diagnosis
    # Changes whenever the parts should be loaded again.
    version: str

    def page(self) -> bytes:
        return self._page(
            "job.html", attempts=attempt_history(self.job), expiry_note=expiry_note(self.job)
        )

    def charts(self, zoom: Zoom) -> bytes:
        section = job_sections.charts(job_charts(self.job, self.diagnosis, zoom))
        return self.site.part("job/charts.html", section.data, **section.values)

    def costs(self) -> bytes:
        advice = advise(self.job, self.diagnosis, Facts(), DEFAULT_MIN_LOSS)
        section = job_sections.costs(job_costs(self.job, self.diagnosis), self.diagnosis, advice)
        return self.site.part("job/costs.html", section.data, **section.values)

    def step_page(self, step: int, rank: int | None) -> bytes:
        timeline = self._timeline(step, rank, replay=False)
        ranks = timeline.ranks
        listed = (pl.int_range(pl.len()) < _RANKS_LISTED) | pl.col("rank").eq_missing(rank)
        return self._page(
            "step.html",
            step=step,
            rank=rank,
            timeline=job_sections.timeline_data(timeline, self._bare_charts()),
            charts=self._bare_charts(),
            ranks=ranks.filter(listed).to_dicts(),
            rank_count=ranks.height,
            before=self._neighbour(step, -1),
            after=self._neighbour(step, 1),
        )

    def step_story(self, step: int, rank: int | None) -> bytes:
        timeline = self._timeline(step, rank, replay=True)
        data = job_sections.timeline_data(timeline, self._bare_charts())
        return self.site.part(
            "served/step_story.html",
            data,
            has_ideal=timeline.ideal is not None,
            story=step_story(self.job, step),
            diagnosis=self.diagnosis,
            most=_ROWS_SHOWN,
        )

    def rank_page(self, rank: int) -> bytes:
        place = self.job.read("ranks", ranks=[rank]).to_dicts()
        stays = self.job.read("attempts", ranks=[rank]).sort("attempt").to_dicts()
        if not place and not stays:
            raise NotFoundError(f"Job {self.job.id} has no rank {rank}.")
        return self._page(
            "rank.html",
            rank=rank,
            place=place[0] if place else stays[-1],
            stays=stays,
            moved=len({stay["host"] for stay in stays}) > 1,
            findings=[(n, f) for n, f in enumerate(self.diagnosis.findings, 1) if rank in f.ranks],
            suspicions=[
                (n, f) for n, f in enumerate(self.diagnosis.suspects, 1) if rank in f.ranks
            ],
        )

    def rank_history(self, rank: int) -> bytes:
        charts = job_charts(self.job, self.diagnosis, Zoom(ranks=(rank, rank)))
        section = job_sections.charts(charts)
        own = charts.overview and charts.overview.ranks.row(0, named=True)
        data = section.data | {"rank": rank}
        return self.site.part("served/rank_history.html", data, own=own, **section.values)

    def rank_operators(self, rank: int) -> bytes:
        profile = rank_profile(self.job, self.diagnosis, rank)
        return self.site.part("served/rank_operators.html", profile=profile)

    def _page(self, template: str, /, **values: object) -> bytes:
        shared = {"row": self.row, "job": self.job, "diagnosis": self.diagnosis}
        return self.site.page(template, version=self.version, **shared, **values)

    def _bare_charts(self) -> JobCharts:
        return JobCharts(self.diagnosis, None, sees_own_time(self.job, self.diagnosis))

    def _timeline(self, step: int, rank: int | None, *, replay: bool) -> StepTimeline:
        found = timelines_of(self.job, self.diagnosis, [step], rank, replay=replay)
        if not found:
            info = self.job.info
            held = f"; it has steps from {info.first_step} to {info.last_step}" * bool(info.steps)
            raise NotFoundError(f"Job {self.job.id} has no step {step}{held}.")
        return found[0]

    def _neighbour(self, step: int, direction: int) -> int | None:
        """The nearest recorded step. A table may hold only every n-th, so the search widens."""
        info, reach = self.job.info, 16
        room = step - (info.first_step or 0) if direction < 0 else (info.last_step or 0) - step
        if room > 0 and info.steps == (info.last_step or 0) - (info.first_step or 0) + 1:
            return step + direction
        while room > 0:
            ends = sorted((step + direction, step + direction * min(reach, room)))
            chunks = read_steps(self.job, [], steps=(ends[0], ends[1]))
            if steps := [int(s) for chunk in chunks for s in chunk.steps]:
                return steps[0] if direction > 0 else steps[-1]
            room, reach = (0 if reach >= room else room), reach * 32
        return None
