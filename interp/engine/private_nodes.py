"""Dask's scheduler and worker without their HTTP servers, which ask for no key, and which no option turns off.

A worker imports this before it is given its GPU and its threads, so it must not import torch.
"""

from distributed import Scheduler, Worker


class PrivateScheduler(Scheduler):
    def start_http_server(self, *args: object, **kwargs: object) -> None:
        pass


class PrivateWorker(Worker):
    def start_http_server(self, *args: object, **kwargs: object) -> None:
        pass
