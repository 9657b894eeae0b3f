"""A peer that the host does not hold back: a dense Qwen3's decode step in plain PyTorch, replayed as one CUDA graph."""

import torch
import transformers
from torch.nn import functional


class GraphDecoder:
    """Greedy, at batch 1, with a `transformers` model's weights. Projections of one input are joined into one."""

    def __init__(self, model: transformers.PreTrainedModel, capacity: int) -> None:
        self.model, self.config, self.layers = model, model.config, model.model.layers
        self.qkv = [_joined(layer.self_attn, "q_proj", "k_proj", "v_proj") for layer in self.layers]
        self.gate_up = [_joined(layer.mlp, "gate_proj", "up_proj") for layer in self.layers]
        shape = (len(self.layers), 2, 1, self.config.num_key_value_heads, capacity, self.config.head_dim)
        self.cache = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.slots = torch.arange(capacity, device=model.device)
        self.tokens, self.position = torch.zeros_like(self.slots), torch.zeros_like(self.slots[:1])
        cos, sin = model.model.rotary_emb(self.cache, self.slots[None])
        half = self.config.head_dim // 2
        self.cos, self.signed_sin = cos[0], torch.cat([-sin[0, :, :half], sin[0, :, half:]], dim=1)

    def capture(self) -> None:
        self.step()  # Libraries set themselves up on a first call, which a graph may not hold.
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.step()

    def read(self, prompt: torch.Tensor) -> None:
        """Fills the cache with all of the prompt but its last token."""
        for index in range(len(prompt) - 1):
            self.tokens[index], self.position[0] = prompt[index], index
            self.graph.replay()

    def generate(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        """The prompt that was `read`, with `count` more tokens."""
        self.tokens[: len(prompt)], self.position[0] = prompt, len(prompt) - 1
        for _ in range(count):
            self.graph.replay()
        return self.tokens[None, : len(prompt) + count].cpu()

    def step(self) -> None:
        config, at = self.config, self.position
        kv_heads, head_dim = config.num_key_value_heads, config.head_dim
        cos, signed_sin = self.cos[at], self.signed_sin[at]
        mask = torch.where(self.slots <= at, 0, -torch.inf).to(self.cache.dtype)[None]

        def norm(x: torch.Tensor, module: torch.nn.Module) -> torch.Tensor:
            return functional.rms_norm(x, x.shape[-1:], module.weight, config.rms_norm_eps)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            return torch.addcmul(x * cos, x.roll(head_dim // 2, -1), signed_sin)

        x = self.model.model.embed_tokens(self.tokens[at])
        for layer, qkv, gate_up, (keys, values) in zip(self.layers, self.qkv, self.gate_up, self.cache, strict=True):
            attention, rows = layer.self_attn, functional.linear(norm(x, layer.input_layernorm), qkv)
            q, k, v = rows.view(-1, head_dim).split([config.num_attention_heads, kv_heads, kv_heads])
            keys.index_copy_(2, at, rotate(norm(k, attention.k_norm))[None, :, None])
            values.index_copy_(2, at, v[None, :, None])
            groups = rotate(norm(q, attention.q_norm)).view(1, kv_heads, -1, head_dim)
            mixed = functional.scaled_dot_product_attention(groups, keys, values, mask)
            x = torch.addmm(x, mixed.reshape(1, -1), attention.o_proj.weight.T)
            gate, up = functional.linear(norm(x, layer.post_attention_layernorm), gate_up).chunk(2, dim=1)
            x = torch.addmm(x, functional.silu(gate) * up, layer.mlp.down_proj.weight.T)
        at += 1
        self.tokens.index_copy_(0, at, self.model.lm_head(norm(x, self.model.model.norm)).argmax(-1))


def _joined(module: torch.nn.Module, *names: str) -> torch.Tensor:
    """The module goes on with views of the result, so that no weight is held twice."""
    linears = [getattr(module, name) for name in names]
    joined = torch.cat([linear.weight for linear in linears])
    for linear, view in zip(linears, joined.split([linear.out_features for linear in linears]), strict=True):
        linear.weight.data = view
    return joined
