from laggard.cli.options import FormatOption, LakeOption, OutOption
from laggard.cli.output import emit


def jobs(lake: LakeOption = None, format: FormatOption = None, out: OutOption = None) -> None:
    """List the jobs in the lake, with the verdict of each job whose diagnosis is up to date.

    Example:
      laggard jobs --format json
    """
    from laggard.api.jobs import jobs

    emit(jobs(lake=lake), format, out)
