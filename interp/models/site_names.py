"""Finding a model's sites by the names that edits give them."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from interp.errors import InterpError, NotApplicableError, suggest
from interp.models.config import ModelConfig
from interp.models.hooked import Names
from interp.models.nn.block import Block
from interp.models.nn.sites import AXES, EMBED, Site, short_name
from interp.models.origin import Origin

_RELATIONAL_TERMS = ("z_relation", "z_symbol")  # only the relational heads have these, and they come last in a layer


class SiteNames:
    """The part of `HookedModel` that the engine and the analyses find its sites through.

    A site has three names: `z` in an `At`, `attn.hook_z` within a block, and `blocks.3.attn.hook_z` in `hook_dict`.
    """

    if TYPE_CHECKING:  # what the model supplies
        origin: Origin
        blocks: Sequence[Block]
        hook_dict: dict[str, Any]

        @property
        def cfg(self) -> ModelConfig: ...
        def match(self, names: Names) -> list[str]: ...

    @property
    def mixing(self) -> str:
        """The site of the weights that multiply the values."""
        return "attn.hook_filter" if self.cfg.graph_filter else "attn.hook_pattern"

    def hook_name(self, layer: int, name: str) -> str:
        """Turn a hook's name within a block into its name in `hook_dict`."""
        return name if name == EMBED else f"blocks.{layer}.{name}"

    @property
    def block_hooks(self) -> list[str]:
        """The names, within a block, of the sites that an edit can name."""
        hooks = [EMBED] if self.hook_name(0, EMBED) in self.hook_dict else []
        block_prefixes = tuple(self.hook_name(layer, "") for layer in range(len(self.blocks)))
        for name in self.hook_dict:
            if name.startswith(block_prefixes):
                hooks.append(re.sub(r"^.*?blocks\.\d+\.", "", name))
        return list(dict.fromkeys(hooks))

    def sites(self, name: str) -> list[Site]:
        """List each layer's site of one name, such as `attn.hook_z`. A bridged model may lack it in some layers."""
        full_names = [self.hook_name(layer, name) for layer in range(len(self.blocks))]
        present = [full_name for full_name in full_names if full_name in self.hook_dict]
        matched = self.match(present or full_names)  # if no layer has it, `match` refuses with a suggestion
        return [cast(Site, self.hook_dict[full_name]) for full_name in matched]

    def find_site(self, site: str) -> tuple[str, range]:
        """Find the site that an `At` names, and return its hook's name within a block and the numbers of its units."""
        spellings = f"hook_{site}", f"attn.hook_{site}", f"mlp.hook_{site}", f"attn.{site}", f"mlp.{site}", site
        hooks = self.block_hooks
        hook = next((spelling for spelling in spellings if spelling in hooks), None)
        if hook is None:
            raise self._refuse_site(site)
        n_units = self.n_units(hook)
        first_unit = self.cfg.n_heads - n_units if hook.endswith(_RELATIONAL_TERMS) else 0
        return hook, range(first_unit, first_unit + n_units)

    def n_units(self, name: str) -> int:
        """Count a site's heads, relations or neurons. Any other site is one unit."""
        site = self.sites(name)[0]
        if site.sizes:
            return site.sizes[0]
        cfg = self.cfg
        if name.endswith(_RELATIONAL_TERMS):
            return cfg.relational.n_heads
        counts = {"head": cfg.n_heads, "relation": cfg.n_relations, "neuron": cfg.d_mlp}
        return next((counts[axis] for axis in site.axes if axis in counts), 1)

    def _refuse_site(self, site: str) -> InterpError:
        known = dict.fromkeys(map(short_name, self.block_hooks))
        advice = " model.with_features adds one." if site.startswith("features") else suggest(site, known)
        # Another model may have a site that this one lacks.
        refusal = NotApplicableError if f"hook_{site}" in AXES else InterpError
        return refusal(f"{self.origin.name} has no site {site!r}.{advice} Its sites are {', '.join(known)}.")
