"""Configure Ray Train so that workers on one machine create their process group themselves, through a file.

Ray Train's default is torch's TCP store, which listens on every interface and looks up its peers in DNS, even for a
single worker. This module is separate because Ray Train's controller imports it, and should import little else.
"""

from dataclasses import dataclass

from ray.train.backend import Backend, BackendConfig


class _FileRendezvousBackend(Backend):
    share_cuda_visible_devices = True


@dataclass
class FileRendezvousConfig(BackendConfig):
    """A `torch_config` that leaves `init_process_group` to `worker.join_worker_group`.

    Attributes:
        backend: Unused. `TorchTrainer` requires the attribute.

    """

    backend: str = "selected by the workers"

    @property
    def backend_cls(self) -> type[Backend]:
        """The Ray Train backend, which does nothing at startup."""
        return _FileRendezvousBackend
