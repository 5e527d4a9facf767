// Compiles every page of a folder with Docusaurus's own loader, and writes each page's tree as HTML.
// Usage: NODE_PATH=.venv/node/node_modules node sites_mdx.cjs PAGES OUTPUT
const fs = require("fs");
const path = require("path");
const { compileToJSX } = require("@docusaurus/mdx-loader/lib/utils");
const { DEFAULT_PARSE_FRONT_MATTER } = require("@docusaurus/utils");

const [pages, output] = process.argv.slice(2).map((name) => path.resolve(name));
const escape = (text) => String(text).replace(/[&<>"]/g, (sign) => `&#${sign.charCodeAt(0)};`);
let tree;

// A component is written as an element of its name, and JavaScript as code, so that both can be compared.
function html(node) {
  if (node.type === "text") return escape(node.value);
  if (node.value !== undefined) return `<code class="script">${escape(node.value)}</code>`;
  const inside = (node.children ?? []).map(html).join("");
  if (node.type === "root") return inside;
  if (node.tagName === "h1") delete node.properties.id; // as Docusaurus's theme does
  const given = node.attributes?.map((one) => [one.name ?? "spread", one.value?.value ?? one.value]);
  const attributes = (given ?? Object.entries(node.properties)).map(([key, value]) => ` ${key}="${escape(value)}"`);
  const name = node.tagName ?? (/^[a-z]/.test(node.name ?? "") ? node.name : `x-${node.name}`);
  return `<${name}${attributes.join("")}>${inside}</${name}>`;
}

const options = {
  admonitions: true,
  siteDir: pages,
  staticDirs: [],
  rehypePlugins: [() => (root) => void (tree = root)],
  markdownConfig: {
    format: "mdx",
    emoji: true,
    anchors: { maintainCase: false },
    mdx1Compat: { comments: true, admonitions: true, headingIds: true },
    hooks: { onBrokenMarkdownLinks: () => undefined, onBrokenMarkdownImages: () => undefined },
  },
};

async function main() {
  for (const name of fs.readdirSync(pages, { recursive: true }).filter((one) => /\.mdx?$/.test(one))) {
    const filePath = path.join(pages, name);
    const fileContent = fs.readFileSync(filePath, "utf8");
    try {
      const { frontMatter } = await DEFAULT_PARSE_FRONT_MATTER({ filePath, fileContent });
      await compileToJSX({ filePath, fileContent, frontMatter, options, compilerName: "server" });
      const title = frontMatter.title ? `<h1>${escape(frontMatter.title)}</h1>` : "";
      const target = path.join(output, name.replace(/\.mdx?$/, ".html"));
      fs.mkdirSync(path.dirname(target), { recursive: true });
      fs.writeFileSync(target, `<main>${title}${html(tree)}</main>`);
    } catch (error) {
      console.log(`ERROR ${name}: ${error.cause?.message ?? error.message}`);
    }
  }
}

main();
