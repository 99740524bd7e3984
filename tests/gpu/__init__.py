import sys

import torch

if "simulated_gpu" in sys.modules:  # A CPU build cannot resize a device's storage, so FSDP2's keep their size.
    _resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda storage, size: storage if storage.is_cuda else _resize(storage, size)
