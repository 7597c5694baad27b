import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule.text.sandbox import MAX_SOURCE, Template

MESSAGES = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Où?\n"},
    {"role": "assistant", "content": "<think>hm</think>\nIci", "tool_calls": [{"z": 1, "a": [True, None]}]},
]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if m.role != 'user' %}\n  {{ m.content | trim }}\n  {% endif %}\n{% endfor %}\n",
        "{% for m in messages if m.role != 'user' %}{{ loop.revindex }}{% break %}{% else %}none{% endfor %}",
        "{{ messages | tojson }}{{ messages[2] | tojson(indent=2, sort_keys=true) }}",
        "{% for m in messages %}{% generation %}{% set x = m.role %}{{ x }}{% endgeneration %}{{ x }}{% endfor %}",
        "{% set ns = namespace(seen=[]) %}{% for m in messages[::-1] %}{% set ns.seen = ns.seen + [m.role] %}"
        "{% endfor %}{{ ns.seen | join(', ') }}{{ '-'.join(messages | map(attribute='role')) }}",
        "{% macro f(n) %}{{ n }}{{ f(n - 1) if n else caller() if caller }}{% endmacro %}{{ f(3) }}"
        "{% call f(0) %}x{% endcall %}",
        "{% set text | upper %}{{ messages[1].content }}{% endset %}{% filter trim | indent(2) %}{{ text * 2 }}"
        "{% endfilter %}",
        "{% for key, value in dict(a=1, b=(2, 3)).items() %}{{ '%s=%s' % (key, value) }}{% endfor %}"
        "{{ '{:>4}'.format(2 ** 5 % 7) }}{{ '%03d' | format(7) }}{{ 'a' | center(5) }}{{ 1.25 | round(1) }}",
        "{{ messages[2].content.split('</think>')[-1].lstrip('\\n').replace('I', 'i') | replace('c', 'k') }}"
        "{{ strftime_now('%Y') | length }}{{ missing is defined }}{{ missing | join }}",
    ],
)
def test_rendering_equals_transformers(source):
    from transformers.utils.chat_template_utils import render_jinja_template

    (expected,), _ = render_jinja_template([MESSAGES], chat_template=source)
    assert Template(source).render({"messages": MESSAGES}, seconds=10) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_an_endless_template_is_stopped_in_any_thread(source):
    with ThreadPoolExecutor(1) as pool, pytest.raises(ferrule.Error, match="ran for more than"):
        pool.submit(Template(source).render, {}, seconds=0.05).result()


def doubling(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 9 }}",
        "{{ 10 ** 8 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        doubling("'a'", "n.x + n.x"),
        doubling("'a'", "n.x ~ n.x"),
        doubling("big", "[n.x, n.x]"),
        doubling("big", "namespace(a=n.x, b=n.x)"),
        doubling("3", "n.x * n.x"),
        "{% for _ in range(9999) %}{{ big }}{% endfor %}",
        "{% set text %}{% for _ in range(9999) %}{{ big }}{% endfor %}{% endset %}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a'.ljust(1000000000) }}",
        "{{ big.replace('a', big) }}",
        "{{ big | replace('', big) }}",
        "{{ big.join(big) }}",
        "{{ range(9999) | map('string') | join(big) }}",
        "{{ range(9999) | map('center', 30000) | list }}",
        "{{ '%1000000000d' % 1 }}",
        "{{ '%*d' % (1000000000, 1) }}",
        "{{ '{:1000000000}'.format(1) }}",
        "{{ '{:{}}'.format(1, 1000000000) }}",
        "{{ [[1]] | tojson(indent=1000000000) }}",
    ],
)
def test_a_huge_value_is_refused_before_it_is_built(source):
    template = Template(source)
    tracemalloc.start()
    try:
        with pytest.raises(ferrule.Error, match=r"built .* was stopped"):
            template.render({"big": "a" * 100_000}, seconds=10)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursed"),
        ("{{ raise_exception('No system role') }}", "refuses these messages: No system role"),
        ("{{ 'a' + 1 }}", "TypeError"),
        ("{{ [].append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "not valid Jinja"),
        ("{% break %}", "not valid Jinja"),
        pytest.param("{{" + "(" * 5000, "not valid Jinja", id="deep"),
        pytest.param("a" * (MAX_SOURCE + 1), "limit", id="long"),
    ],
)
def test_a_failing_template_gives_an_error(source, message):
    with pytest.raises(ferrule.Error, match=message):
        Template(source).render({}, seconds=10)
