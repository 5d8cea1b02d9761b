import numpy as np

from optimizer.evaluation.columns import ColumnBuilder


def test_many_small_batches_keep_their_order_and_their_longest_text():
    column, names = ColumnBuilder(), [f"sample {number}" for number in range(1200)]
    for start in range(0, len(names), 2):
        column.add(np.array(names[start : start + 2]))
    assert (column.finish().tolist(), column.batches, column.ragged) == (names, 600, False)


def test_rows_of_another_shape_make_no_column():
    column = ColumnBuilder()
    for width in [3, 4] * 300:
        column.add(np.zeros((2, width)))
    assert column.ragged
