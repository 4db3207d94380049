"""The release of torchcsprng whose interface this is, and ours."""

import falkor_torch

__version__ = f"0.2.1+falkor.{falkor_torch.__version__}"
git_version = f"falkor_torch-{falkor_torch.__version__}"
