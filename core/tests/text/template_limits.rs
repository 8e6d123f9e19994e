//! Templates that would take the stack or the memory, and large chats that must still render.

use halfbyte_core::Result;
use halfbyte_core::text::{Chat, ChatTemplate};
use serde_json::{Value, json};

use crate::folders::{checkpoint, folder};

/// A quarter of what the server's threads have.
const STACK_BYTES: usize = 2 << 20;

fn render(template: &str, messages: &[Value]) -> Result<String> {
    let work = || {
        let template = ChatTemplate::new(&folder(&json!({"files": {"chat_template.jinja": template}})))?.unwrap();
        template.render(&Chat { messages, tools: None, variables: None, now: Default::default() })
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| thread.spawn_scoped(scope, work).unwrap().join().unwrap())
}

fn assert_fails(template: &str, cause: &str) {
    let shown = &template[..template.len().min(300)];
    let error = render(template, &[]).map(drop).expect_err(shown).to_string();
    assert!(error.contains(cause), "{shown}: {error}");
}

/// Runs `body` so many times, with a namespace `n` whose `x` starts as `first`.
fn repeat(first: &str, times: usize, body: &str) -> String {
    format!("{{% set n = namespace(x={first}) %}}{{% for _ in range({times}) %}}{body}{{% endfor %}}")
}

#[test]
fn long_chain_is_refused_and_the_longest_allowed_compiles() {
    let chains = [
        ("{{ 'a'", " ~ x", " }}"),
        ("{{ 1", " + 1", " }}"),
        ("{{ x", " and x", " }}"),
        ("{{ ", "not ", "x }}"),
        ("{{ ", "- ", "1 }}"),
        ("{{ ", "1 if x else ", "2 }}"),
        ("{{ 'a'", " | trim", " }}"),
        ("{{ x", " is defined", " }}"),
        ("{{ 'a'", "[0]", " }}"),
        ("{% macro unused() %}{{ x", ".y", " }}{% endmacro %}"),
        ("{% macro unused() %}{{ x", "()", " }}{% endmacro %}"),
        ("{% filter trim", " | trim", " %}{% endfilter %}"),
        ("{% if x %}", "{% elif x %}", "{% endif %}"),
    ];
    for (start, link, end) in chains {
        let chain = |links| [start, &link.repeat(links), end].concat();
        render(&chain(499), &[]).expect(link);
        assert_fails(&chain(100_000), "chat_template.jinja: has a chat template that cannot be read: line 1 nests");
    }
}

#[test]
fn deep_nesting_is_refused_and_a_wide_list_is_not() {
    let nest = |open: &str, inside: &str, close: &str, depth| open.repeat(depth) + inside + &close.repeat(depth);
    let chain = " + 1".repeat(400);
    assert_fails(&format!("{{{{ {} }}}}", nest("(", "1", &(chain + ")"), 50)), "nests");
    assert_fails(&format!("{{% set {} = x %}}", nest("(", "a", ",)", 100_000)), "nests");
    assert_fails(&format!("{{{{ {} }}}}", nest("[", "1", "]", 400)), "recursion");
    assert_fails(&nest("{% if x %}", "", "{% endif %}", 100_000), "recursion");
    assert_fails(&nest(&format!("{{% if x %}}{}", "{% elif x %}".repeat(400)), "", "{% endif %}", 100), "nests");
    let wide = format!("{{{{ [{}] | length }}}}", "{'a': [1 + 1]}, ".repeat(2000));
    assert_eq!(render(&wide, &[]).unwrap(), "2000");
}

#[test]
fn endless_recursion_is_an_error() {
    assert_fails("{% for x in [1] recursive %}{{ loop([x]) }}{% endfor %}", "recursion");
    assert_fails("{% macro f() %}{% call f() %}{% endcall %}{{ caller() }}{% endmacro %}{{ f() }}", "recursion");
    assert_fails("{{ 'a' | map(*['map'] * 100000) }}", "at most");
}

#[test]
fn value_nested_by_a_loop_is_an_error() {
    let wrappers = [
        "[n.x]",
        "(n.x,)",
        "range(9) + [n.x]",
        "{'a': n.x}",
        "{n.x: 1}",
        "dict(a=n.x)",
        "n.x | batch(1)",
        "n.x | zip",
        "n.x | groupby('a')",
        "loop.cycle(a=n.x)",
    ];
    for wrapper in wrappers {
        assert_fails(&repeat("[1]", 99_999, &format!("{{% set n.x = {wrapper} %}}")), "nested more than 160 deep");
    }
    assert_fails(&"{% set x = [x] %}".repeat(1000), "nested more than 160 deep");
}

#[test]
fn deepest_value_can_be_used_in_the_deepest_macro() {
    let twins = repeat("1, y=1", 158, "{% set n.x = {'a': n.x} %}{% set n.y = {'a': n.y} %}");
    let uses = "{{ n.x == n.y }}{{ n.x < n.y }}{{ (n.x ~ n.y | tojson ~ n.x | pprint ~ {n.x: 1}) > '' }}";
    let descend =
        format!("{{% macro f(k) %}}{{% if k %}}{{{{ f(k - 1) }}}}{{% else %}}{uses}{{% endif %}}{{% endmacro %}}");
    assert_eq!(render(&(twins + &descend + "{{ f(39) }}"), &[]).unwrap(), "TrueFalseTrue");
}

#[test]
fn chains_that_no_printing_shows_are_walked_and_dropped_without_recursion() {
    let links = [
        "{% set n.x = n.x[:] %}",
        "{% set n.x = n.x * 1 %}",
        "{% set n.x = [] + n.x + [] %}",
        "{% set n.x = n.x | reverse %}",
        "{% set n.x = n.x | chain('') %}",
        "{% set n.x = [namespace(x=n.x)] %}",
        "{% for _ in n.x %}{% set n.x = [loop] %}{% endfor %}",
        "{% for _ in n.x %}{% do loop.changed(n.x, loop) %}{% set n.x = [loop] %}{% endfor %}",
    ];
    for link in links {
        let template = repeat("[1]", 20_000, link) + "{{ n.x | list | length }}{{ n.x == [2] }}";
        assert_eq!(render(&template, &[]).expect(link), "1False");
    }
    assert_eq!(render("{% set n = namespace() %}{% set n.x = n %}{{ n ~ '' }}", &[]).unwrap(), "<Namespace>");
}

#[test]
fn template_that_outgrows_its_room_is_an_error() {
    let megabyte = "'x' * 1000000";
    let expressions = [
        "'x' * 99000000",
        "(1,) * 30000000",
        "(['x' * 1000] * 90000000) ~ ''",
        "(['xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx'] * 90000000) ~ ''",
        "range(1000) | join(n.x)",
        "n.x.join(range(1000))",
        "n.x | replace('x', 'y' * 1000)",
        "n.x.replace('x', 'y' * 1000)",
        "['a'] | map('replace', '', n.x * 40) | list",
        "'a' | indent(1000000000, true)",
        "[[1]] | tojson(indent=n.x * 30)",
        "'%1000000000s' | format(1)",
        "'{:}>1000000000000}'.format(1)",
        "('{0}' * 1000).format(n.x)",
        "(n.x * 4).split('x')",
        "(n.x * 4) | split('x')",
        "('\\n' * 4000000).splitlines()",
        "('\\n' * 4000000) | lines",
        "[1] | batch(30000000, 0)",
        "[1] | slice(30000000)",
        "([n] * 1000) | join(attribute='x')",
        "([n] * 1000) | sum('x', '')",
        "([n] * 1000) | sort(attribute='x,x')",
        "([n] * 1000) | map(attribute='x')",
        "dict(*n.x, *n.x, *n.x)",
        "strftime_now('%c' * 9000000)",
    ];
    let bodies = [
        "{{ n.x }}",
        &"raw text ".repeat(1000),
        "{% set captured %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = captured %}",
        "{% set n.x = n.x + n.x %}",
        "{% set n.x = n.x ~ n.x %}",
        "{% set n.x = [n.x, n.x] %}",
        "{% set n.x = (n.x, n.x) %}",
        "{% set n.kept = (n.kept or range(10000)) + [n.x] %}",
        "{% set n.kept = namespace(older=n.kept, text=n.x ~ loop.index) %}",
    ];
    let once = expressions.map(|expression| repeat(megabyte, 1, &format!("{{% set unused = {expression} %}}")));
    for template in once.into_iter().chain(bodies.map(|body| repeat(megabyte, 99_999, body))) {
        assert_fails(&template, "the chat template needs more than 64 MiB; shorten the chat or fix the template");
    }
}

#[test]
fn values_that_were_dropped_take_no_room() {
    let template = repeat("''", 300, "{% set n.x = n.x + 'x' * 10000 %}") + "{{ n.x | length }}";
    assert_eq!(render(&template, &[]).unwrap(), "3000000");
}

#[test]
fn list_grows_by_one_for_each_of_many_messages() {
    // Copying the list each time would take twice the steps that a render has.
    let grown = repeat("[]", 70_000, "{% set n.x = n.x + [loop.index] %}");
    let uses = "{{ n.x | sum }} {{ n.x[-1] }} {{ n.x == range(1, 70001) | list }} {{ (n.x + n.x)[69999:70001] }}";
    assert_eq!(render(&(grown + uses), &[]).unwrap(), "2450035000 70000 True [70000, 1]");
}

#[test]
fn largest_chats_that_the_server_takes_still_render() {
    let template = ChatTemplate::new(&checkpoint("qwen3-awq")).unwrap().unwrap();
    // The shortest message takes 29 bytes of JSON, and the body of a vision model may have 64 MiB.
    for (count, bytes) in [((8 << 20) / 29, 0), (1, 64 << 20)] {
        let content = "a".repeat(bytes);
        let messages = vec![json!({"role": "user", "content": content}); count];
        let prompt =
            template.render(&Chat { messages: &messages, tools: None, variables: None, now: Default::default() });
        let turns = format!("<|im_start|>user\n{content}<|im_end|>\n").repeat(count);
        assert!(
            prompt.unwrap() == format!("<|im_start|>system\nYou are tiny.<|im_end|>\n{turns}<|im_start|>assistant\n")
        );
    }
}
