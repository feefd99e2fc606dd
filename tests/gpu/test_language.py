"""The steps of a language model, with their tensors on the GPU."""

import secateur
from tests.language import kit


def test_a_decoder_is_cut_distilled_and_quantised_on_the_gpu(on_gpu, tmp_path):
    model = secateur.load_model(kit.save(kit.network(), tmp_path))
    data = secateur.load_dataset(kit.chats(5))
    steps = [
        {"type": "drop_blocks", "blocks": ["*.layers.1"], "images": 1},
        {"type": "prune", "widths": {"*.k_proj": 16}, "images": 1},
        {"type": "distill", "steps": 1},
        {"type": "quantize", "precision": "int4", "images": 1, "types": {"*.down_proj": "Q4_K"}},
    ]
    with on_gpu():
        result = secateur.run(steps, model=model, dataset=data)
    assert result.after.params < result.before.params
    assert {tensor.device.type for tensor in result.model.weights.values()} == {"cpu"}
