"""`show --html`: one self-contained page. The template escapes every value, and the page may run nothing."""

from typing import Any

import jinja2

from jax_pretrain_data._src.cli.show import captioned_segments, row_title
from jax_pretrain_data._src.core.errors import printable

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  :root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
  body { max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
  h1 { font-size: 1.5rem; margin: 0; }
  h2 { font-size: 1rem; margin: 0 0 .4rem; }
</style>
"""

_PAGE = """\
<title>Step {{ step }}</title>
<style>
  section { border-top: 1px solid #8884; padding: 1rem 0; }
  dl { display: flex; flex-wrap: wrap; gap: .25rem; margin: 0 0 .4rem; font-size: .8rem; }
  dl > div { background: #8882; border-radius: .25rem; padding: 0 .4rem; overflow-wrap: anywhere; }
  dt, dd { display: inline; margin: 0; }
  dd { font-weight: bold; }
  .origin { font-size: .8rem; opacity: .7; overflow-wrap: anywhere; }
  .segment { font: .85rem/1.6 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere;
             border-left: 3px solid #4a86e8; padding-left: .7rem; margin: .1rem 0 .8rem; }
  mark { background: #2ea04340; color: inherit; }
  ins { text-decoration: none; font-weight: bold; }
  ins::before { content: " → "; font-weight: normal; }
  .images { max-width: 96rem; }
  .images main { display: grid; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); gap: 1rem; }
  .images section { border: 0; padding: 0; }
  .images h2 { font-size: .85rem; margin: .3rem 0 .2rem; }
  .images .origin { font-size: .7rem; line-height: 1.3; margin-bottom: .3rem; }
  .images .segment { font-size: .75rem; line-height: 1.4; padding-left: .4rem; margin-bottom: .3rem; }
  img { display: block; width: 100%; outline: 1px solid #8884; }
  img.slot { display: inline-block; width: 8rem; margin: 0 .4rem .4rem 0; }
</style>
<body{% if "png_base64" in rows[0] %} class="images"{% endif %}>
<h1>Step {{ step }}</h1>
<p>{{ rows | length }} of {{ batch_size }} rows.
{% if rows | selectattr("segments") | first %}
<mark>Trained tokens</mark> are marked, and each bar is a segment.
{% endif %}
</p>
<main>
{% for row in rows %}
<section>
{% if row.png_base64 %}
<img alt="The image of row {{ row.row }}" src="data:image/png;base64,{{ row.png_base64 }}">
{% endif %}
<h2>{{ "Row %d" % row.row if row.valid else row_title(row) }}</h2>
{% for png in row.pngs_base64 %}
<img class="slot" alt="Image {{ loop.index0 }} of row {{ row.row }}" src="data:image/png;base64,{{ png }}">
{% endfor %}
{% if row.valid %}
<dl>
{% for name, value in row.labels.items() %}<div><dt>{{ name }}</dt> <dd>{{ value }}</dd></div>{% endfor %}
{% if row.padding %}<div><dt>padding</dt> <dd>{{ "{:,}".format(row.padding) }}</dd></div>{% endif %}
</dl>
{% endif %}
{% for origins, runs in captioned_segments(row) %}
{% for origin in origins %}<div class="origin">{{ origin }}</div>{% endfor %}
{% if runs %}<div class="segment" dir="auto">{% for run in runs %}{% if run.trained -%}
<mark>{{ run.text }}{% if "target" in run %}<ins>{{ run.target }}</ins>{% endif %}</mark>
{%- else %}{{ run.text }}{% endif %}{% endfor %}</div>{% endif %}
{% endfor %}
</section>
{% endfor %}
</main>
"""


def render(result: dict[str, Any]) -> str:
    return fill_in(_PAGE, result | {"row_title": row_title, "captioned_segments": captioned_segments})


def fill_in(template: str, values: dict[str, Any]) -> str:
    """A whole page, from a template of what follows the shared head."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, finalize=lambda value: printable(str(value), keep="\n\t")
    )
    return environment.from_string(f"{_HEAD}{template}</html>\n").render(values)
