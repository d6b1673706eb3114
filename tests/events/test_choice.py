"""Columns over a growing vocabulary, against plain lists."""

import gc
import random
import weakref
from collections import Counter

import numpy as np
import pytest

from cannstream.events.choice import Choice, Vocabulary, paired
from cannstream.events.table import SharedValue

BLANK = SharedValue(None)


def rows_of(column):
    return [column.values[at] for at in column.index]


def number(shared):
    return shared.value


def remainder(shared):
    return shared.value % 3


def twice(shared):
    return shared.value, shared.value


def negated(shared):
    return -shared.value


def windows(rng, values):
    """Each with some rows, after the values have perhaps grown."""
    for _ in range(30):
        values += [SharedValue(rng.randrange(100)) for _ in range(rng.choice([0, 0, 1, 40]) if values else 1)]
        yield Choice(values, np.array([rng.randrange(len(values)) for _ in range(rng.choice([0, 1, 50]))], np.int64))


@pytest.mark.parametrize("kind", [list, Vocabulary])
@pytest.mark.parametrize("seed", range(5))
def test_a_column_gives_what_its_rows_would_one_by_one(kind, seed):
    columns = []
    for column in windows(random.Random(seed), kind()):
        rows = rows_of(column)
        numbers = list(map(number, rows))
        assert column.mapped(number, int).tolist() == numbers
        assert column.mapped(twice, int).tolist() == [[each, each] for each in numbers]
        assert rows_of(classes := column.classified(remainder)) == [each % 3 for each in numbers]
        assert len(set(classes.values)) == len(classes.values)
        assert rows_of(column.each(negated)) == [-each for each in numbers]
        assert rows_of(blanked := column.with_first(BLANK)) == rows
        assert blanked.values[0] is BLANK
        assert rows_of(compact := column.compact()) == rows
        assert Counter(compact.values) == Counter(set(rows))
        assert rows_of(paired(column, classes)) == [(each, remainder(each)) for each in rows]
        expected = {(each, count, count * each.value) for each, count in Counter(rows).items()}
        assert set(column.totals(np.array(numbers))) == expected
        columns.append(column)
    for parts in (columns, [*columns, Choice([BLANK], np.zeros(2, np.int64))]):
        assert rows_of(Choice.join(parts)) == [row for part in parts for row in rows_of(part)]


@pytest.mark.parametrize("method", ["mapped", "classified"])
def test_a_function_is_asked_once_about_each_value_in_use_and_never_about_another(method):
    asked, used = Counter(), set()

    def note(shared):
        asked[shared] += 1
        return True

    for column in windows(random.Random(1), values := Vocabulary()):
        getattr(column, method)(note)
        used.update(rows_of(column))
    assert asked == Counter(used)
    assert len(used) < len(values)


def test_results_go_with_their_function_and_with_their_vocabulary_though_no_garbage_is_collected():
    def wrapped(shared):
        return SharedValue(shared.value)

    column = Choice(Vocabulary([SharedValue(1)]), np.zeros(1, np.int64))
    gc.disable()
    try:
        of_lambda = weakref.ref(column.classified(lambda shared: wrapped(shared)).values[0])
        of_function = weakref.ref(column.classified(wrapped).values[0])
        assert (of_lambda(), of_function().value) == (None, 1)
        del column
        assert of_function() is None
    finally:
        gc.enable()
