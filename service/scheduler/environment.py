"""Which of the scheduler's variables a job's process gets. Any other may hold a secret."""

import os
from fnmatch import fnmatchcase

from evoprune.service.settings import Settings

_FOR_ANY_JOB = """
    PATH HOME USER LOGNAME LANG LANGUAGE LC_* TZ LD_LIBRARY_PATH LD_PRELOAD DYLD_LIBRARY_PATH MALLOC_* EVOPRUNE_DEBUG
    PYTHONPATH PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX PYTHONUNBUFFERED
    PYTHONHASHSEED PYTHONUTF8 PYTHONIOENCODING PYTHONWARNINGS PYTHONFAULTHANDLER
    CUDA_* CUBLAS_* CUDNN_* NVIDIA_VISIBLE_DEVICES NVIDIA_TF32_OVERRIDE NCCL_* GLOO_* TORCH_* PYTORCH_* ATEN_*
    OMP_* KMP_* MKL_* OPENBLAS_* ONEDNN_* DNNL_* LOKY_MAX_CPU_COUNT TOKENIZERS_PARALLELISM ORT_DISABLE_TELEMETRY
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE DO_NOT_TRACK
"""
_FOR_THE_HUB = (
    "HF_* HUGGINGFACE_* HUGGING_FACE_* TRANSFORMERS_* NETRC XDG_CACHE_HOME"  # `hub.job_environment` sifts them.
)
_FOR_RAY = "RAY_* EVOPRUNE_RAY_*"


def inherited_variables(settings: Settings, on_ray: bool) -> dict[str, str]:
    patterns = f"{_FOR_ANY_JOB} {_FOR_THE_HUB} {_FOR_RAY if on_ray else ''}".split() + settings.job_variables
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)}
