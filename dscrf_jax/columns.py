"""The column layout of tokens: which column is the label, which are features, and where new data has them.

A *column* is numbered as in the training data, and an *index* as in the new tokens. Both count from 0. Everything here
is a pure function of widths, names and values. `dscrf_jax.io` infers the layout of a file and applies these functions
to it.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable

from dscrf_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class ColumnLayout:
    """The roles of the columns of a model's training tokens, or of a file.

    Attributes:
        width: The number of columns of a token.
        feature_columns: The columns that features read. The first one holds the word.
        label_column: The column that holds the label, or None if the labels are stored apart from the tokens.
        header: The name of each column, or an empty tuple if the columns have no names.
        allows_extra_columns: Whether `width` is only a lower bound, as it is for a model imported from CRF++.
        has_fixed_order: Whether the file format fixes the order of the columns, as CoNLL-U does.

    Examples:
        >>> layout = ColumnLayout(width=3, feature_columns=(1, 2), label_column=0)
        >>> layout.map_columns(3)
        {1: 1, 2: 2}
        >>> layout.map_columns(2)
        {1: 0, 2: 1}
    """

    width: int
    feature_columns: tuple[int, ...] = ()
    label_column: int | None = None
    header: tuple[str, ...] = ()
    allows_extra_columns: bool = False
    has_fixed_order: bool = False

    @property
    def unlabeled_width(self) -> int:
        """The number of columns of a token without its label."""
        return self.width if self.label_column is None else self.width - 1

    @property
    def labeled_width(self) -> int:
        """The number of columns of a token with its label."""
        return self.unlabeled_width + 1

    @property
    def label_name(self) -> str | None:
        """The name of the label column, or None if there is no header or no label column."""
        if not self.header or self.label_column is None:
            return None
        return self.header[self.label_column]

    def get_column_name(self, column: int) -> str:
        """Returns the name of a column for messages.

        Args:
            column: The column number.

        Returns:
            Its name in the header, or its number if there is no header.
        """
        return self.header[column] if self.header else str(column)

    def map_columns(self, width: int) -> dict[int, int]:
        """Locates the feature columns in new tokens whose columns have no names.

        Args:
            width: The number of columns of the new tokens.

        Returns:
            The index in the new tokens of each of `feature_columns`.

        Raises:
            InputError: No arrangement of the training columns has this width.
        """
        feature_columns = self.feature_columns
        includes_label = width == self.labeled_width or (self.allows_extra_columns and width > self.labeled_width)
        # New text also lacks any other annotation that follows the features, such as a second label column.
        feature_width = max(feature_columns, default=0) + 1
        label_column = 0 if self.header or self.label_column is None else self.label_column
        ends_before_label = feature_width <= label_column and width in (feature_width, label_column)
        if includes_label or ends_before_label:
            return {column: column for column in feature_columns}

        has_only_word = width == len(feature_columns) == 1
        has_only_features = bool(self.header) and width in (
            len(feature_columns),
            len(feature_columns) + 1,
        )  # A label may follow.
        if has_only_word or has_only_features:
            return {column: index for index, column in enumerate(feature_columns)}

        if width == self.unlabeled_width and not self.header:
            return {column: self._get_unlabeled_index(column) for column in feature_columns}
        expected_columns = [self.header[column] for column in feature_columns] if self.header else self.unlabeled_width
        raise InputError(f"tokens have {width} columns; the model takes {expected_columns}, or those and the label")

    def map_file_columns(self, file_layout: "ColumnLayout") -> dict[int, int]:
        """Locates the feature columns in a file: by name if both layouts have a header, and otherwise by position.

        Args:
            file_layout: The layout of the new file.

        Returns:
            The index in the file's tokens of each of `feature_columns`.

        Raises:
            InputError: The file lacks a feature column, or has the wrong number of columns.
        """
        if self.is_matched_by_width(file_layout):
            return self.map_columns(file_layout.width)

        columns = self.feature_columns
        if self.header and (len(columns) > 1 or self.header[columns[0]] in file_layout.header):
            return {column: _find_required_column(file_layout.header, self.header[column]) for column in columns}

        file_indices = file_layout.feature_columns
        if len(columns) == 1:
            return {columns[0]: file_indices[0]}
        if len(file_indices) != self.unlabeled_width:
            feature_names = [file_layout.header[index] for index in file_indices]
            raise InputError(
                f"the file has the feature columns {feature_names}, but the model was trained on {self.unlabeled_width}"
            )
        return {column: file_indices[index] for column, index in self.map_columns(self.unlabeled_width).items()}

    def is_matched_by_width(self, file_layout: "ColumnLayout") -> bool:
        """Returns whether `map_file_columns` uses only the width of the file, and none of its column names.

        Args:
            file_layout: The layout of the new file.

        Returns:
            True if the file has no header, or has a fixed column order and the width of the training data.
        """
        return not file_layout.header or (file_layout.has_fixed_order and file_layout.width == self.width)

    def find_label_index(self, file_layout: "ColumnLayout") -> int | None:
        """Locates the labels that the model predicts in a labeled file.

        Args:
            file_layout: The layout of the new file.

        Returns:
            The index of the gold label in the file's tokens, which is -1 if it follows the training columns. None if
            the file has a header that offers no label column.

        Raises:
            InputError: The file has no header, and its width is not that of labeled tokens.
        """
        if self.label_name is not None and self.label_name in file_layout.header:
            return file_layout.header.index(self.label_name)
        if file_layout.header:
            return file_layout.label_column

        file_width = file_layout.width
        if file_width == self.labeled_width:
            return -1 if self.label_column is None else self.label_column
        if self.header and file_width == len(self.feature_columns) + 1:
            return -1
        if self.allows_extra_columns and file_width > self.labeled_width:
            return -1 if self.label_column is None else self.label_column
        header_suffix = f": {list(self.header)}" if self.header else ""
        cause = f"{file_width} columns, but the training data had {self.labeled_width} with the label{header_suffix}"
        if file_width == self.unlabeled_width:
            cause += "; the file seems to have no labels, so it can only be tagged (dscrf tag)"
        raise InputError(cause)

    def _get_unlabeled_index(self, column: int) -> int:
        """Returns the index of a column in tokens from which the label column was removed."""
        follows_label = self.label_column is not None and column > self.label_column
        return column - 1 if follows_label else column


def is_label_column(column_values: Iterable[str], classes: Iterable[Hashable], min_fraction: float) -> bool:
    """Returns whether a column holds the labels of a model, ignoring case.

    Args:
        column_values: The value of each token in the column.
        classes: The labels of the model.
        min_fraction: The fraction of `column_values` that must be among `classes`.

    Returns:
        True if at least that fraction of the values are labels.

    Examples:
        >>> is_label_column(["o", "B-NP", "dog"], ["O", "B-NP"], min_fraction=0.5)
        True
    """
    class_names = {str(label).casefold() for label in classes}
    value_counts = collections.Counter(column_values)
    label_count = sum(count for value, count in value_counts.items() if value.casefold() in class_names)
    return label_count >= min_fraction * value_counts.total()


def _find_required_column(header: tuple[str, ...], column_name: str) -> int:
    if column_name not in header:
        raise InputError(f"the file has nothing for column {column_name!r}, which the model was trained with")
    return header.index(column_name)
