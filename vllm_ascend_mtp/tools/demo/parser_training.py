"""Trains the demo parser in fp32, and then its head on the finished parser's states.

Left alone, attention takes thousands of steps to find what to look at. So the heads that find the
last box written are wired by hand, and three more are told where to look: at the word that asks
for forks, and at that box's field and the next in the image.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from tqdm import trange

from vllm_ascend_mtp.reference.parser import pages, tokens
from vllm_ascend_mtp.reference.parser.model import PAGE_GRID, TOKENS_A_TILE, Parser, cut_tiles
from vllm_ascend_mtp.tools.demo.parser_examples import NO_LABEL, ROOT, Token, make_example

SEED = 0
STEPS, HEAD_STEPS, WARM_UP_STEPS = 1200, 400, 20
HEAD_PASSES, HEAD_BATCH = 30, 256
LEARNING_RATE = 6e-3
IMAGE_TOKENS = (PAGE_GRID[0] * PAGE_GRID[1] + 1) * TOKENS_A_TILE
# The image token that covers each field, and `</img>` for a field that does not exist.
FIELD_TOKENS = torch.tensor(
    [
        (row // 2 * PAGE_GRID[0] + column // 2) * TOKENS_A_TILE + row % 2 * 2 + column % 2
        for row in range(pages.ROWS)
        for column in range(pages.COLUMNS)
    ]
    + [IMAGE_TOKENS]
)
TRAITS = {"type": list(pages.COLOURS), "letter": list(pages.WORDS), "mark": list(pages.MARKS)}


class Pass(NamedTuple):
    """A forked page and a plain one, from their images on, and what the parser made of them."""

    blocks: list[list[pages.Block]]
    labels: Tensor
    fields: Tensor
    embeddings: Tensor
    attentions: tuple[Tensor, ...]
    states: Tensor


class Trainer:
    def __init__(self) -> None:
        self.random = random.Random(SEED)
        self.parser = Parser()
        self.language = self.parser.model.language_model
        self.language.set_attn_implementation("eager")
        for name, weight in self.language.named_parameters():
            if name.endswith(("q_norm.weight", "k_norm.weight")) or name == "norm.weight":
                nn.init.constant_(weight, 2.0)  # Or attention and logits could not be sharp.
            elif weight.dim() == 2:
                nn.init.normal_(weight, std=0.5 if "embed" in name else 0.06)
        size = self.language.config.hidden_size
        self.probes = nn.ModuleDict({f"{t}s": nn.Linear(size, len(v)) for t, v in TRAITS.items()})
        tokenizer = tokens.build_tokenizer()
        forked, plain = (
            tokens.prompt_ids(tokenizer, prompt, IMAGE_TOKENS)
            for prompt in (tokens.FORKED_PROMPT, tokens.PLAIN_PROMPT)
        )
        self.opening = plain[: plain.index(tokens.IMAGE)]
        self.prompts = forked[len(self.opening) :], plain[len(self.opening) :]
        self.last_words = torch.tensor([ids.index(tokens.IDS["."]) - 1 for ids in self.prompts])

    @torch.no_grad()
    def wire_box_finder(self) -> None:
        """Boxes come in order, so the last one written is the one with the highest number.

        Two coordinates of an embedding hold a constant and that number. The first layer's first
        key head puts them where RoPE turns slowest, and its queries ask for the number alone.
        """
        constant, number = 0, 1
        embeddings, layer = self.language.embed_tokens.weight, self.language.layers[0]
        embeddings[:, constant], embeddings[:, number] = 1, 0
        embeddings[tokens.BOXES, number] = torch.linspace(0.1, 0.6, pages.FIELDS)
        projector = self.parser.model.multi_modal_projector.linear_2
        projector.weight[number], projector.bias[number] = 0, 0
        layer.input_layernorm.weight[[constant, number]] = 1

        attention = layer.self_attn
        slowest = attention.head_dim // 2 - 1
        queries, keys = (
            projection.weight.unflatten(0, (-1, attention.head_dim))
            for projection in (attention.q_proj, attention.k_proj)
        )
        sharing = len(queries) // len(keys)
        queries[:sharing], queries[:, slowest], keys[0] = 0, 0, 0
        queries[:sharing, slowest, constant] = 1
        keys[0, slowest, number], keys[0, slowest - 1, constant] = 1, 1
        attention.q_norm.weight[slowest], attention.k_norm.weight[slowest] = 64, 2

    def run(self) -> Pass:
        # Pages of one count need little padding. Only full ones show the last fields.
        count = min(self.random.randint(0, pages.FIELDS * 5 // 4), pages.FIELDS)
        blocks = [pages.random_blocks(self.random, count) for _ in self.prompts]
        examples = [
            make_example(prompt, page, forked, self.random)
            for prompt, page, forked in zip(self.prompts, blocks, (True, False), strict=True)
        ]
        ids, fields = _column(examples, "id", tokens.PAD), _column(examples, "field", -1)
        positions, forks = _column(examples, "position", 1 << 14), _column(examples, "fork", ROOT)
        tiles = torch.cat([cut_tiles(pages.draw_page(page)) for page in blocks])
        embeddings = self.parser.embed(ids, tiles)

        # The tokens before the image are the same on every page, so they are computed once.
        cache = self.language(torch.tensor([self.opening]), use_cache=True).cache
        cache.batch_repeat_interleave(len(examples))
        own = (forks[:, None] == forks[..., None]) & (positions[:, None] <= positions[..., None])
        inherited = (forks[:, None] == ROOT) & (positions[:, None] < forks[..., None])
        mask = functional.pad(torch.where(own | inherited, 0, -torch.inf), (len(self.opening), 0))
        out = self.language(
            inputs_embeds=embeddings,
            attention_mask={"full_attention": mask[:, None]},
            position_ids=len(self.opening) + positions,
            cache=cache,
            output_attentions=True,
        )
        labels = _column(examples, "labels", NO_LABEL)
        return Pass(blocks, labels, fields, embeddings, out.attentions, out.last_hidden_state)

    def parser_loss(self) -> Tensor:
        self.wire_box_finder()  # The last step has moved it.
        done = self.run()
        answer = done.labels[..., 0] != NO_LABEL
        logits = self.parser.lm_head(done.states[answer])
        loss = functional.cross_entropy(logits, done.labels[answer][:, 0])
        return 3 * loss + self._attention_loss(done, answer) + self._reading_loss(done)

    def _attention_loss(self, done: Pass, answer: Tensor) -> Tensor:
        first, second = (attention[..., len(self.opening) :] for attention in done.attentions)
        word = self.last_words[:, None, None].expand_as(done.fields[:, None])
        fields = FIELD_TOKENS[torch.stack([done.fields, done.fields + 1], dim=1)]
        shares = first[:, -1:].gather(-1, word[..., None]), second.gather(-1, fields[..., None])
        return -(torch.cat(shares, dim=1).transpose(1, 2)[answer] + 1e-9).log().mean()

    def _reading_loss(self, done: Pass) -> Tensor:
        """A field's image token must tell what the field shows."""
        features = done.embeddings[:, FIELD_TOKENS[: len(done.blocks[0])]].flatten(0, 1)
        blocks = [block for page in done.blocks for block in page]
        loss = torch.zeros(())
        for trait, values in TRAITS.items():
            shown = [i for i, block in enumerate(blocks) if block.content or trait == "type"]
            labels = torch.tensor([values.index(getattr(blocks[i], trait)) for i in shown])
            if shown:
                loss += functional.cross_entropy(self.probes[f"{trait}s"](features[shown]), labels)
        return loss

    def head_loss(self, states: Tensor, labels: Tensor) -> Tensor:
        rows = self.random.sample(range(len(states)), HEAD_BATCH)
        states, labels, logits = states[rows], labels[rows], []
        for given in labels.T[:-1]:
            states = self.parser.head(states, self.parser.embed(given.clamp(min=0)))
            logits.append(self.parser.lm_head(states))
        return functional.cross_entropy(torch.cat(logits), labels.T[1:].flatten())


def train() -> Parser:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        trainer = Trainer()
    parser = trainer.parser
    target = nn.ModuleList([parser.model, parser.lm_head, trainer.probes])
    _minimise(trainer.parser_loss, target, STEPS, "Training")
    trainer.wire_box_finder()
    target.requires_grad_(False)

    passes = (trainer.run() for _ in range(HEAD_PASSES))
    pairs = [(done.states.flatten(0, 1), done.labels.flatten(0, 1)) for done in passes]
    states, labels = map(torch.cat, zip(*pairs, strict=True))
    drafted = labels[:, 1] != NO_LABEL
    states, labels = states[drafted], labels[drafted]
    _minimise(lambda: trainer.head_loss(states, labels), parser.head, HEAD_STEPS, "Training P-MTP")
    return parser.eval()


def _minimise(loss_of: Callable[[], Tensor], module: nn.Module, steps: int, title: str) -> None:
    groups = [
        # A step in a wide matrix moves its output further.
        {"params": [weight], "lr": LEARNING_RATE * min(1, 64 / weight[0].numel())}
        for weight in module.parameters()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1, 2 * (1 - step / steps))
    )
    with trange(steps, desc=title, unit="step") as progress:
        for _ in progress:
            loss = loss_of()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def _column(examples: list[list[Token]], name: str, filler: int) -> Tensor:
    rows = [torch.tensor([getattr(token, name) for token in example]) for example in examples]
    return pad_sequence(rows, batch_first=True, padding_value=filler)
