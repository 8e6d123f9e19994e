//! Python's way of passing arguments, and the error for a bad one.

use minijinja::{Error, ErrorKind, Value};

pub(super) fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

/// Matches positional and keyword `arguments` to parameter `names`, as Python does. `None` counts as not given.
pub(super) fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, keywords): (&[Value], minijinja::value::Kwargs) = minijinja::value::from_args(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [const { None }; N];
    for (index, (slot, name)) in bound.iter_mut().zip(names).enumerate() {
        let given = match positional.get(index) {
            Some(value) => Some(value.clone()),
            None => keywords.get::<Option<Value>>(name)?,
        };
        *slot = given.filter(|value| !value.is_none());
    }
    keywords.assert_all_used()?;
    Ok(bound)
}
