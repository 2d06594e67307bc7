"""Choose the runner for a model. Nothing heavy is imported unless there may be a GPU."""

from importlib.util import find_spec
from pathlib import Path

from mtp_engine import host
from mtp_engine.checkpoint import read_json
from mtp_engine.model_config import RECIPES, CpuRunnerLacks, read_model_config
from mtp_engine.types import EngineConfig, ModelError

_INSTALL = "Install it with `pip install torch`."


def choose_runner(folder: Path, options: EngineConfig) -> str:
    _refuse_quantized(folder)
    reason = _asks_for_torch(options)
    if options.quantization not in (None, "none"):
        flag = f"--quantization {options.quantization}"
        if reason:
            raise ValueError(f"{flag} is for the cpu runner. Leave out {reason}.")
        if options.dtype == "bfloat16":
            raise ValueError(f"{flag} has its own arithmetic. Leave out --dtype bfloat16.")
        return "cpu"
    if options.runner == "cpu":
        if reason:
            raise ValueError(f"{reason} needs the torch runner. Leave out --runner cpu.")
        return "cpu"
    if not reason:
        try:
            read_model_config(folder)
        except CpuRunnerLacks as lack:
            if not _has_torch():
                raise ModelError(f"{lack}. The torch runner needs torch. {_INSTALL}") from lack
        else:
            return "torch" if options.device is None and _has_gpu() else "cpu"
    if not _has_torch():
        raise ModelError(f"{reason} needs torch. {_INSTALL}")
    return "torch"


def _asks_for_torch(options: EngineConfig) -> str | None:
    if options.device not in (None, "cpu"):
        return f"--device {options.device}"
    if options.dtype not in (None, "float32", "bfloat16"):
        return f"--dtype {options.dtype}"
    return "--runner torch" if options.runner == "torch" else None


def _has_torch() -> bool:
    return find_spec("torch") is not None


def _has_gpu() -> bool:
    if not (host.has_gpu_driver() and _has_torch()):
        return False
    from mtp_engine.torch.device import best_device

    return best_device() != "cpu"


def _refuse_quantized(folder: Path) -> None:
    source = folder / "config.json"
    if scheme := read_json(source).get("quantization_config"):
        method = scheme.get("quant_method") if isinstance(scheme, dict) else None
        raise ModelError(
            f"{source}: the weights are quantized{f' ({method})' if method else ''}, and the "
            f"engine has no kernels for that. Use a bf16, fp16 or fp32 checkpoint. {RECIPES}"
        )
