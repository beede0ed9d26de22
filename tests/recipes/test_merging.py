"""Properties of laying one recipe over another."""

import json
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdiff.errors import RecipeError
from pdiff.recipes.document import Document, apply_overrides, merge, parse_document, yaml_text

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

keys = st.sampled_from("abc")
numbers = st.integers(-9, 9) | st.floats(allow_nan=False, allow_infinity=False)
leaves = st.none() | st.booleans() | numbers | st.lists(numbers, max_size=2)
kinds = st.sampled_from(["x", "y"])


def nested(leaf, wrap=lambda mappings: mappings):
    inner = st.recursive(leaf, lambda items: wrap(st.dictionaries(keys, items)), max_leaves=8)
    return st.dictionaries(keys, inner)


plain = nested(leaves)
with_components = nested(
    leaves | kinds, lambda bare: bare | st.builds(lambda m, k: m | {"type": k}, bare, kinds)
)


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {p: v for key, value in tree.items() for p, v in flat(value, (*path, key)).items()}


@seeded
@given(with_components, with_components)
def test_merging_changes_neither_side_and_repeats_to_no_effect(base, change):
    before = deepcopy((base, change))
    merged = merge(base, change)
    assert (base, change) == before
    assert merge(merged, change) == merged
    assert merge(base, {}) == merge({}, base) == merge(base, base) == base


@seeded
@given(plain, plain)
def test_the_change_wins_and_all_that_it_leaves_alone_stays(base, change):
    merged, changed = flat(merge(base, change)), flat(change)
    assert changed.items() <= merged.items()
    for path, value in flat(base).items():
        touched = change
        for key in path:
            touched = touched.get(key, ...) if isinstance(touched, dict) else touched
        if touched is ...:
            assert merged[path] == value
    assert all(path in changed or path in flat(base) for path in merged)


@seeded
@given(plain, plain, kinds, kinds)
def test_options_carry_over_only_within_one_type(old, new, first, second):
    merged = merge(old | {"type": first}, new | {"type": second})
    assert merged == (merge(old, new) if first == second else new) | {"type": second}


@seeded
@given(with_components, st.lists(keys, min_size=1, max_size=4), leaves)
def test_an_override_equals_a_file_with_that_one_change(base, path, value):
    text = json.dumps(value)
    file = "".join(f"{'  ' * depth}{key}:\n" for depth, key in enumerate(path)).rstrip()
    by_file = merge(base, parse_document(f"{file} {text}", "file").value)
    overridden = apply_overrides(Document(base), [f"{'.'.join(path)}={text}"]).value
    assert overridden == by_file
    assert flat(overridden)[tuple(path)] == value


lookalikes = st.text("01_.eE+-xo:~ \n#'", max_size=6) | st.sampled_from(
    ["null", "True", "2026-01-01"]
)


@seeded
@given(nested(leaves | lookalikes | st.text()))
def test_what_is_written_reads_back_the_same(value):
    assert repr(parse_document(yaml_text(value), "text").value) == repr(value)


@pytest.mark.parametrize("value", ["*hunter2", "!hunter2", "!secret hunter2", "!hunter2!x"])
def test_a_tag_or_an_unknown_alias_is_refused_without_being_quoted(value):
    with pytest.raises(RecipeError, match=r"site:2: .*in quotes") as caught:
        parse_document(f"user: me\npassword: {value}\n", "site")
    assert "hunter2" not in str(caught.value)


def test_a_merge_key_takes_a_list_whose_first_mapping_wins():
    text = "a: &a {x: 1}\nb: &b {x: 2, y: 2, z: 2}\nc: {<<: [*a, *b], z: 3}"
    assert parse_document(text, "site").value["c"] == {"x": 1, "y": 2, "z": 3}
