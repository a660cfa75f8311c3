// Making the page match its description: [tag, attributes, children], where a child may also be text.
// An element that is still described stays, and with it its focus, its picture and what was typed in it.

function patchChildren(parent, descriptions) {
  const unused = new Map();
  for (const node of parent.childNodes) unused.set(node.identity, [...(unused.get(node.identity) ?? []), node]);
  const nodes = descriptions.map((description) => {
    const identity = identityOf(description);
    const node = unused.get(identity)?.shift() ?? make(description);
    return Object.assign(node, { identity });
  });
  for (const leftOver of unused.values()) leftOver.forEach((node) => node.remove());
  nodes.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
    if (typeof descriptions[place] !== "string") patch(node, descriptions[place]);
    else if (node.data !== descriptions[place]) node.data = descriptions[place];
  });
}

function identityOf(description) {
  if (typeof description === "string") return "text";
  const [tag, attributes] = description;
  return `${tag} ${attributes.class} ${attributes.key}`;
}

function make(description) {
  return typeof description === "string" ? new Text() : document.createElement(description[0]);
}

// Only what the description has changed is touched, so the browser may add attributes and text of its own.
function patch(element, description) {
  const [, attributes, children] = description;
  const [, oldAttributes, oldChildren] = element.description ?? [null, {}, []];
  element.description = description;
  for (const name in oldAttributes) if (!(name in attributes)) element.removeAttribute(name);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== oldAttributes[name]) element.setAttribute(name, value);
  }
  if (children.length || oldChildren.length) patchChildren(element, children);
  if ("data-value" in attributes) showValue(element, attributes["data-value"] !== oldAttributes["data-value"]);
}
