"""Private attributes of Lightning, which is reached through the Trainer and not imported here."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


def logged_step(trainer: Any) -> int:
    """The step under which ``self.log`` files this batch. ``global_step`` rises once for each optimizer."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Any) -> bool:
    """Whether the next batch belongs to the same step as the one that has just ended."""
    return trainer.fit_loop.epoch_loop._should_accumulate()


def training_step_again(trainer: Any, batch: Any, batch_idx: int, mute_logger: Callable[[], Any]) -> Callable[[], Any]:
    """A function that calls ``training_step`` on ``batch`` once more, outside DDP's wrapper, and logs nothing."""

    def run() -> Any:
        module = trainer.lightning_module
        arguments = trainer.fit_loop.epoch_loop._build_kwargs({}, batch, batch_idx).values()
        with _muted(trainer, mute_logger), trainer.precision_plugin.train_step_context():
            return module.training_step(*arguments)

    return run


@contextmanager
def _muted(trainer: Any, mute_logger: Callable[[], Any]) -> Iterator[None]:
    module, loggers = trainer.lightning_module, trainer.loggers
    trainer.loggers = [mute_logger() for _ in loggers]
    own_log = vars(module).get("log")
    module.log = lambda *args, **kwargs: None  # `log_dict` goes through it too.
    try:
        yield
    finally:
        trainer.loggers = loggers
        del module.log
        if own_log is not None:
            module.log = own_log


def before_training_step(trainer: Any, action: Callable[[], None]) -> Callable[[], None]:
    """Call ``action`` once, after every other ``on_train_batch_start``, unless the returned function is called first.

    Later callbacks and the module's own hook may still edit the batch, draw random numbers or set flags. The strategy's
    hook is the last, so it is wrapped for one call.
    """
    strategy, name = trainer.strategy, "on_train_batch_start"
    original, undo = getattr(strategy, name), ExitStack()
    if name in vars(strategy):
        undo.callback(setattr, strategy, name, original)
    else:
        undo.callback(delattr, strategy, name)

    def once(*args: Any, **kwargs: Any) -> None:
        undo.close()
        original(*args, **kwargs)
        action()

    setattr(strategy, name, once)
    return undo.close


def in_side_hook(module: Any) -> bool:
    """Whether an ``on_*`` hook is running, of a callback or of the module, and not a step or its backward pass."""
    return (module._current_fx_name or "").startswith("on_")


def takes_dataloader_iter(trainer: Any) -> bool:
    """Whether ``training_step`` fetches its own batches."""
    return type(trainer.fit_loop._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"


def fabric_scaler(optimizer: Any) -> Any:
    """The loss scaler behind an optimizer that Fabric has set up, if there is one."""
    precision = getattr(getattr(optimizer, "_strategy", None), "precision", None)
    return getattr(precision, "scaler", None)
