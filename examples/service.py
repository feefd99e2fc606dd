"""Has the service at $SECATEUR_URL prune `net.pt2`. It needs no torch. See sample_project.py."""

from secateur.client import Client

with Client() as client:
    job = client.submit(
        [{"type": "prune", "budget": {"macs": 0.5}}],
        model=client.add_model("net.pt2"),
        dataset=client.add_dataset("images"),
    )
    result = client.wait(job)
    print(f"Top-1 went from {result.before.top1:.1%} to {result.after.top1:.1%}.")
    print("The model is", client.download(result.model, "model.onnx", "from-service/model.onnx"))
    print("The report is", client.report(job, "from-service"))
