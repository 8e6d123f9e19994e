// Finding and making elements. Strings only ever become text.

export function byId<T extends HTMLElement>(id: string, type: new () => T): T {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page has no ${type.name} with the id "${id}"`);
  return element;
}

export function make<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** Has a screen reader say it. */
export function announce(text: string): void {
  byId("announcer", HTMLElement).textContent = text;
}

/**
 * A press often puts another button under the pointer, as Send becomes Stop. So a double click, or a key that is held
 * down, presses a button only once.
 */
export function ignoreRepeatedPresses(): void {
  const ignore = (event: Event): void => {
    if (!(event.target instanceof Element) || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(
    "click",
    (event) => {
      if (event.detail > 1) ignore(event);
    },
    true,
  );
  addEventListener(
    "keydown",
    (event) => {
      if (event.repeat && event.key === "Enter") ignore(event);
    },
    true,
  );
}
