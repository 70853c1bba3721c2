"""The static description of a stack of CRF layers."""

import dataclasses

from dscrf_jax.errors import InputError
from dscrf_jax.model._constraints import Constraints
from dscrf_jax.serialization import saved_as
from dscrf_jax.validation import check_argument, check_integer

SCALE_RATIO = 4  # The width of each time scale, relative to the previous one.
_MAX_SCALE_COUNT = 10


@saved_as("LayerSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The structure of one CRF layer, which reads the observations and the frame posteriors of the layers below it.

    Args:
        states: The number of states per group of a hidden layer. None makes a supervised layer, which has one state per
            label.
        groups: The number of independent softmaxes, each over `states` states. State `s` of group `g` is unit
            `s * groups + g`. Only a hidden layer with `chain=False` can have several groups.
        chain: Whether the layer is a linear-chain CRF, which has transitions, instead of a zeroth-order CRF.
        log: Whether the layer outputs log posteriors (equations 17-19 of the paper) instead of probabilities (its
            section 2).
        centred: Whether a hidden layer outputs its probabilities minus `1 / states`. The probabilities of a group sum
            to 1, and in joint training this constant input from many groups would saturate the layer above.
        observations: Whether the layer reads the observations, which is the tandem structure of the paper.
        attributes: The layer reads only the sparse attributes with an id below this number. None reads all of them.
        window: The number of frames of dense observations that the layer reads on each side of a frame.
        scales: The number of time scales of dense observations that the layer also reads. Scale `k`, from 1, has the
            mean and the log standard deviation of the `4**k` frames before a frame, and of as many after it.
        reach: The number of layers directly below this one that it reads. None reads all of them (equation 17).
        posterior_window: The number of frames of lower-layer posteriors that it reads on each side of a frame.
        posterior_scales: The number of such time scales of lower-layer posteriors, which have only the means.
        bias: Whether the layer has a bias per unit and, if it is a chain, start and end scores.
        pooled: Whether this top layer predicts one label per sequence, from the mean of its inputs over the frames.
        statistics: Whether a pooled layer also reads the mean product of each posterior with each dense observation.

    Raises:
        InputError: A count is out of range, or two settings are incompatible.
    """

    states: int | None = None
    groups: int = 1
    chain: bool = False
    log: bool = False
    centred: bool = False
    observations: bool = True
    attributes: int | None = None
    window: int = 0
    scales: int = 0
    reach: int | None = None
    posterior_window: int = 0
    posterior_scales: int = 0
    bias: bool = True
    pooled: bool = False
    statistics: bool = False

    def __post_init__(self) -> None:
        check_argument(self.window >= 0, "window", ">= 0", self.window)
        check_argument(self.posterior_window >= 0, "posterior_window", ">= 0", self.posterior_window)
        for field_name in ("scales", "posterior_scales"):
            check_integer(field_name, getattr(self, field_name), 0, _MAX_SCALE_COUNT)
        for field_name in ("states", "groups", "attributes", "reach"):
            field_value = getattr(self, field_name)
            check_argument(field_value is None or field_value >= 1, field_name, ">= 1", field_value)
        if self.groups > 1 and (self.chain or not self.states):
            raise InputError(f"groups > 1 requires a hidden layer (with states) and chain=False, got {self}")
        if self.pooled and (self.chain or self.reads_neighbors):
            raise InputError(f"pooled=True requires chain=False, and no windows or scales, got {self}")
        if self.centred and (self.log or not self.states):
            raise InputError(f"centred=True requires a hidden layer (with states) and log=False, got {self}")
        if self.statistics and not self.pooled:
            raise InputError(f"statistics=True requires pooled=True, got {self}")

    @property
    def context_size(self) -> int:
        """The number of values that the window and the scales give for each dense observation."""
        return 2 * self.window + 1 + 4 * self.scales

    @property
    def reads_neighbors(self) -> bool:
        """Whether the layer has a window or a time scale."""
        return bool(self.window or self.scales or self.posterior_window or self.posterior_scales)


@saved_as("StackSpec")
@dataclasses.dataclass(frozen=True, kw_only=True)
class StackSpec:
    """The structure of a model: its layers and the sizes of its inputs. It is hashable, and static under `jax.jit`.

    Args:
        labels: The number of labels.
        layers: The layers, from the bottom to the top. The top layer has one state per label, and is either a linear
            chain or pooled. The default, a single chain, is a linear-chain CRF.
        dense_dim: The number of dense features per frame.
        attributes: The number of distinct sparse attributes.
        move_attributes: The number of distinct sparse attributes on which the transitions of the top layer depend.
        constraints: The transitions that the top layer allows. None allows all of them.

    Raises:
        InputError: The layers do not form a valid stack, or `constraints` does not match the top layer.
    """

    labels: int
    layers: tuple[LayerSpec, ...] = (LayerSpec(chain=True),)
    dense_dim: int = 0
    attributes: int = 0
    move_attributes: int = 0
    constraints: Constraints | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(self.layers))
        if not all(isinstance(layer, LayerSpec) for layer in self.layers):
            raise InputError(f"layers must be a list of LayerSpec, got {self.layers!r:.80}")
        if not self.layers or not (self.layers[-1].chain or self.pooled) or self.units(-1) != self.labels:
            raise InputError(
                "the last layer must be a chain, LayerSpec(chain=True), or pooled, and must have one state per label"
            )
        if any(layer.pooled for layer in self.layers[:-1]):
            raise InputError("only the last layer can have pooled=True")
        if self.pooled and self.attributes:
            raise InputError(f"a pooled layer requires dense observations only, got attributes={self.attributes}")
        if self.constraints is not None and self.pooled:
            raise InputError("constraints require the last layer to be a chain, but it is pooled")
        if self.constraints is not None and self.constraints.labels != self.labels:
            raise InputError(
                f"constraints must be a matrix of size {self.labels + 1} (the labels and the sequence boundary), "
                f"got size {self.constraints.labels + 1}"
            )
        if not self.layers[0].observations:
            raise InputError("the first layer must have observations=True, because it has no other input")

    @property
    def pooled(self) -> bool:
        """Whether the model predicts one label per sequence instead of one per frame."""
        return self.layers[-1].pooled

    @property
    def hidden_depth(self) -> int:
        """The number of layers up to and including the highest hidden layer."""
        return max((depth for depth, layer in enumerate(self.layers[:-1], 1) if layer.states), default=0)

    @property
    def has_context(self) -> bool:
        """Whether the output of a layer below the top depends on other frames, through a window or a chain."""
        return any(layer.chain or layer.reads_neighbors for layer in self.layers[:-1])

    def units(self, index: int) -> int:
        """Counts the units of a layer.

        Args:
            index: The index of the layer. A negative index counts from the top.

        Returns:
            The number of states per group times the number of groups.
        """
        layer = self.layers[index]
        return (layer.states or self.labels) * layer.groups

    def below(self, index: int) -> range:
        """Lists the lower layers whose outputs a layer reads.

        Args:
            index: The index of the layer. A negative index counts from the top.

        Returns:
            Their indices, in ascending order.
        """
        index %= len(self.layers)
        reach = self.layers[index].reach or index
        return range(max(0, index - reach), index)

    def sparse_height(self, index: int) -> int:
        """Counts the sparse attributes that a layer reads.

        Args:
            index: The index of the layer. A negative index counts from the top.

        Returns:
            The number of rows of its `LayerParams.sparse`, or 0 if it has no such weights.
        """
        layer = self.layers[index]
        if not layer.observations:
            return 0
        return min(self.attributes, layer.attributes or self.attributes)

    def move_height(self, index: int) -> int:
        """Counts the sparse attributes on which the transitions of a layer depend.

        Args:
            index: The index of the layer. A negative index counts from the top.

        Returns:
            The number of rows of its `LayerParams.moves`. Only a top chain that reads the observations has any.
        """
        top_layer = self.layers[-1]
        is_top_layer = index % len(self.layers) == len(self.layers) - 1
        return self.move_attributes if is_top_layer and top_layer.chain and top_layer.observations else 0

    def dense_width(self, index: int) -> int:
        """Counts the dense features that a layer reads, including its windows, scales and pooled statistics.

        Args:
            index: The index of the layer. A negative index counts from the top.

        Returns:
            The number of rows of its `LayerParams.dense`, or 0 if it has no such weights.
        """
        layer = self.layers[index]
        lower_unit_count = sum(self.units(lower_index) for lower_index in self.below(index))
        feature_count = lower_unit_count * (2 * (layer.posterior_window + layer.posterior_scales) + 1)
        if layer.observations:
            feature_count += self.dense_dim * layer.context_size
        if layer.statistics:
            feature_count += lower_unit_count * self.dense_dim
        return feature_count

    def get_weight_shapes(self, index: int) -> dict[str, tuple[int, ...] | None]:
        """Returns the shapes of the weights of a layer.

        Args:
            index: The index of the layer. A negative index counts from the top.

        Returns:
            The shape of each field of `LayerParams` by name, or None for a field that the layer does not have.
        """
        layer = self.layers[index]
        unit_count = self.units(index)
        attribute_count = self.sparse_height(index)
        dense_feature_count = self.dense_width(index)
        transition_attribute_count = self.move_height(index)
        boundary_shape = (unit_count,) if layer.chain and layer.bias else None
        return {
            "sparse": (attribute_count, unit_count) if attribute_count else None,
            "dense": (dense_feature_count, unit_count) if dense_feature_count else None,
            "bias": (unit_count,) if layer.bias else None,
            "transitions": (unit_count, unit_count) if layer.chain else None,
            "start": boundary_shape,
            "end": boundary_shape,
            "moves": (transition_attribute_count, unit_count**2) if transition_attribute_count else None,
        }
