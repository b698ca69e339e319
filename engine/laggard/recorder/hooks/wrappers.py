"""The shapes of wrapper that the hooks share.

Each steps aside while torch.compile traces it, so that compiled graphs stay as they were.
"""

import sys
from collections.abc import Callable
from typing import Any

from ..clocks import Label
from ..patching import Function
from ..session import Active, Session

Wrapper = Callable[[Function], Function]


def timed(label_of: Callable[..., Label | None]) -> Wrapper:
    """Charges a call's time to `label_of(session, *args, **kwargs)`, unless that is None."""

    def make(original: Function) -> Function:
        is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

        def laggard_timed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (session := Active.session) is None:
                return original(*args, **kwargs)
            label = safely(session, label_of, *args, **kwargs)
            before = session.enter(label) if label else None
            try:
                return original(*args, **kwargs)
            finally:
                if before:
                    session.switch(before)

        return laggard_timed

    return make


def observed(before: Function | None = None, after: Function | None = None) -> Wrapper:
    """Calls `before` and, unless the call raises, `after`, with the session and the arguments."""

    def make(original: Function) -> Function:
        is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling

        def laggard_observed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (session := Active.session) is None:
                return original(*args, **kwargs)
            if before:
                safely(session, before, *args, **kwargs)
            result = original(*args, **kwargs)
            if after:
                safely(session, after, *args, **kwargs)
            return result

        return laggard_observed

    return make


def safely(session: Session, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(session, *args, **kwargs)
    except Exception as error:
        session.give_up(error)
        return None
