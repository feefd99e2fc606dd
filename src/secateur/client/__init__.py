"""A client of the REST API. It needs no torch.

with Client("http://127.0.0.1:8000") as client:
    model = client.add_model("resnet56.th", architecture="cifar_resnet56")
    data = client.add_dataset("cifar10.zip")
    job = client.submit([{"type": "prune", "budget": {"macs": 0.5}}], model=model, dataset=data)
    result = client.wait(job)
    client.download(result.model, "model.onnx", "small.onnx")
"""

from secateur.client.calls import Client
from secateur.client.errors import FailedError, ServiceError

__all__ = ["Client", "FailedError", "ServiceError"]
