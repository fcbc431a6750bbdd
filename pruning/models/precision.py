"""Where bfloat16 saves time."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)())
