"""The monitors that are compared, each as a callback that records every step."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

import lightning_probe


@dataclass(frozen=True)
class Rival:
    """One that adds seconds to a step is timed on at most ``rounds`` steps. An ``eager`` one cannot be compiled."""

    title: str
    callback: Callable[[], pl.Callback] = pl.Callback
    rounds: int | None = None
    eager: bool = False


class HistogramHooks(pl.Callback):
    """What most people write: ``add_histogram`` for outputs, weights and their gradients, on the probe's layers."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        from lightning_probe.hooks.select import Selection

        def log(tag: str, tensor: Tensor) -> None:
            if trainer.is_global_zero:
                trainer.logger.experiment.add_histogram(tag, tensor.detach().float(), trainer.global_step)

        def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            tensor = output[0] if isinstance(output, tuple) else output
            log(f"activation/{name}", tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(log, f"activation_grad/{name}"))

        self._log = log
        for name, module in Selection().apply(task.network).layers.items():
            module.register_forward_hook(partial(hook, name))

    def on_before_optimizer_step(self, trainer: Any, task: Any, optimizer: Any) -> None:
        for name, parameter in task.network.named_parameters():
            self._log(f"weight/{name}", parameter)
            self._log(f"weight_grad/{name}", parameter.grad)


class WandbWatch(pl.Callback):
    """``wandb.watch(log="all")``, offline. What its service process does after a step is not counted against it."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        self._run = None
        if trainer.is_global_zero:
            folder = trainer.default_root_dir
            os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
            os.environ.update(dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), folder))
            import wandb  # It reads those settings as it is imported.

            quiet: dict[str, Any] = {f"x_disable_{what}": True for what in ("meta", "stats", "viewer", "machine_info")}
            settings = wandb.Settings(console="off", disable_git=True, **quiet)
            self._run = wandb.init(dir=folder, mode="offline", settings=settings)
            self._run.watch(task.network, log="all", log_freq=1)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._run is not None:
            self._run.log({"step": trainer.global_step})

    def on_train_end(self, *_: Any) -> None:
        if self._run is not None:
            import wandb

            self._run.finish()
            wandb.teardown()


class Instruments(pl.Callback):
    """torchinstruments, with its default statistics and histograms."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        from torchinstruments import inject_observer

        inject_observer(
            task.network, interval=timedelta(microseconds=1), output_dir=f"{trainer.default_root_dir}/stats"
        )

    def on_train_end(self, trainer: Any, task: Any) -> None:
        from torchinstruments import remove_observer

        remove_observer(task.network)


class ModuleMetrics(pl.Callback):
    """torch-module-monitor, with three statistics of activations, weights and gradients, sent to TensorBoard."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        from torch_module_monitor import ModuleMonitor

        self._monitor = monitor = ModuleMonitor(monitor_step_fn=lambda step: True)
        monitor.set_module(task.network)
        for name, statistic in {"mean": torch.mean, "std": torch.std, "absmax": lambda x: x.abs().max()}.items():
            for add in (monitor.add_activation_metric, monitor.add_parameter_metric, monitor.add_gradient_metric):
                add(name, statistic)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._monitor.begin_step(trainer.global_step)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._monitor.monitor_parameters()
        self._monitor.monitor_gradients()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._monitor.end_step()
        trainer.logger.log_metrics(self._monitor.get_step_metrics(), trainer.global_step)


class DetectAnomaly(pl.Callback):
    """What ``Trainer(detect_anomaly=True)`` sets, for one batch at a time, since the rivals share the process."""

    def on_train_batch_start(self, *_: Any) -> None:
        torch.set_anomaly_enabled(True)

    def on_train_batch_end(self, *_: Any) -> None:
        torch.set_anomaly_enabled(False)


def _probe(**options: Any) -> Callable[[], pl.Callback]:
    return lambda: lightning_probe.ActivationProbe(**options)


RIVALS = {
    "nothing": Rival("the step itself"),
    "sample": Rival("probe: default signals", _probe(every_n_steps=1, images=False)),
    "weights": Rival(
        "probe: weights and gradients", _probe(every_n_steps=1, images=False, record=("weight", "weight_grad"))
    ),
    "images": Rival("probe: with images", _probe(every_n_steps=1, images_every_n_steps=1)),
    "defaults": Rival("probe: defaults", _probe()),
    "wandb": Rival("`wandb.watch`", WandbWatch),
    "hooks": Rival("`add_histogram` hooks", HistogramHooks, rounds=3, eager=True),
    "instruments": Rival("torchinstruments", Instruments, rounds=1, eager=True),
    "metrics": Rival("torch-module-monitor", ModuleMetrics, rounds=3, eager=True),
    "anomaly": Rival("`detect_anomaly=True`", DetectAnomaly),
}
