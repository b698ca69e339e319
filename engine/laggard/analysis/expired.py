"""What a result that is passed on says when the job's detail was deleted from the lake."""

from laggard.lake import StoredJob


def expiry_note(job: StoredJob) -> str | None:
    if not job.expired:
        return None
    return (
        f"The job's {', '.join(job.expired)} have expired from the lake, so results that "
        "need them are left out"
    )
