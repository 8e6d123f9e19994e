//! The values of `format` that are enforced, as patterns. Any other is an annotation.

use std::sync::LazyLock;

use super::fuel::Fuel;
use super::pattern::Pattern;

pub struct Format {
    name: String,
    pub pattern: Pattern,
    /// Whether JSON Schema defines it. The rest are pydantic's, and zod gives some of their names other patterns.
    pub standard: bool,
}

pub fn find(name: &str) -> Option<&'static Format> {
    static FORMATS: LazyLock<Vec<Format>> = LazyLock::new(formats);
    FORMATS.iter().find(|format| format.name == name)
}

fn formats() -> Vec<Format> {
    let date = date();
    // Python and JavaScript both refuse a leap second.
    let time = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)";
    let octet = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    let ipv4 = format!(r"({octet}\.){{3}}{octet}");
    let ipv6 = ipv6(&ipv4);
    let label = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
    let hostname = format!(r"{label}(\.{label})*");
    let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
    let uuid = |version: &str, variant: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
    };
    let base64 = |digit: &str| format!("({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?");
    let ipv4_prefixed = format!(r"{ipv4}(/(3[0-2]|[12]?\d))?");
    let ipv6_prefixed = format!(r"{ipv6}(/(12[0-8]|1[01]\d|[1-9]?\d))?");
    let standard = [
        ("date-time", format!("{date}[Tt]{time}")),
        ("date", date),
        ("time", time.into()),
        ("duration", duration()),
        ("email", format!(r"{atom}(\.{atom})*@({hostname}|\[{ipv4}\])")),
        ("hostname", hostname),
        ("uri", uri(&ipv6)),
        ("uuid", uuid(HEX, HEX)),
        ("ipv4", ipv4.clone()),
        ("ipv6", ipv6.clone()),
    ];
    let mut others = vec![
        ("base64".into(), base64("[A-Za-z0-9+/]")),
        ("base64url".into(), base64(r"[\w-]")),
        ("fraction".into(), r"-?\d+(\.\d+|/[1-9]\d*)?".into()),
        ("ipvanyaddress".into(), format!("{ipv4}|{ipv6}")),
    ];
    others.extend((1..=8).map(|version| (format!("uuid{version}"), uuid(&version.to_string(), "[89ABab]"))));
    for kind in ["interface", "network"] {
        others.push((format!("ipv4{kind}"), ipv4_prefixed.clone()));
        others.push((format!("ipv6{kind}"), ipv6_prefixed.clone()));
        others.push((format!("ipvany{kind}"), format!("{ipv4_prefixed}|{ipv6_prefixed}")));
    }
    let format = |name: String, whole: String, standard| {
        let pattern = Pattern::parse(&format!("^({whole})$"), &mut Fuel(usize::MAX));
        let mut pattern = pattern.expect("the formats' patterns are well formed");
        pattern.source.clone_from(&name);
        Format { name, pattern, standard }
    };
    let standard = standard.into_iter().map(|(name, whole)| format(name.into(), whole, true));
    standard.chain(others.into_iter().map(|(name, whole)| format(name, whole, false))).collect()
}

const HEX: &str = "[0-9A-Fa-f]";

/// The days of the years 1 to 9999.
fn date() -> String {
    let year = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])";
    let multiple_of_four = "(0[48]|[2468][048]|[13579][26])";
    let day = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    format!(r"({year}-{day}|(\d\d{multiple_of_four}|{multiple_of_four}00)-02-29)")
}

/// RFC 3339, appendix A.
fn duration() -> String {
    let time = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
    format!(r"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({time})?|{time}|\d+W)")
}

/// RFC 3986, section 3.2.2: eight groups, or fewer around a `::`.
fn ipv6(ipv4: &str) -> String {
    let group = format!("{HEX}{{1,4}}");
    let groups = |count: usize| match count {
        0 => String::new(),
        1 => group.clone(),
        _ => format!("({group}:){{{}}}({group}:{group}|{ipv4})", count - 2),
    };
    let shortened = (0..7).map(|after| format!("({group}(:{group}){{0,{}}})?::{}", 6 - after, groups(after)));
    format!("({}|::{}|{})", groups(8), groups(7), Vec::from_iter(shortened).join("|"))
}

/// RFC 3986, section 3.
fn uri(ipv6: &str) -> String {
    let with = |more: &str| format!(r"([\w.~!$&'()*+,;={more}-]|%{HEX}{HEX})");
    let authority = format!(r"({}*@)?(\[{ipv6}\]|{}*)(:\d*)?", with(":"), with(""));
    let path = with(":@/");
    let query = with(":@/?");
    format!(r"[A-Za-z][A-Za-z0-9+.-]*:(//{authority}(/{path}*)?|/?({}{path}*)?)(\?{query}*)?(#{query}*)?", with(":@"))
}
