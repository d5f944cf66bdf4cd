"""A report as one HTML file. It holds its own copy of Plotly, and its security policy forbids loading anything."""

from collections.abc import Sequence

import jinja2
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from tune.tuner.report.sheet import Sheet

_CONFIG = {"displaylogo": False, "showSendToCloud": False}
_TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:">
<link rel="icon" href="data:,">
<title>{{ sheet.title }}</title>
<style>
  body { font: 15px/1.5 system-ui, sans-serif; color: #0f172a; max-width: 1150px; margin: 2rem auto; padding: 0 1rem }
  h2 { font-size: 1.15rem; margin: 2rem 0 .3rem }
  .lead { font-size: 1.25rem; font-weight: 600 }
  dl { display: grid; grid-template-columns: max-content auto; gap: .2rem 1.5rem }
  dt, .note { color: #64748b }
  dd { margin: 0; overflow-wrap: anywhere }
  .warning { background: #fef3c7; border-left: 4px solid #f59e0b; padding: .5rem 1rem }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { padding: .3rem 1rem; text-align: right; border-bottom: 1px solid #e2e8f0 }
  tr > :first-child { text-align: left; padding-left: 0 }
</style>
<script>{{ plotly | safe }}</script>
</head>
<body>
<h1>{{ sheet.title }}</h1>
{% if sheet.lead %}<p class="lead">{{ sheet.lead }}</p>{% endif %}
{% for warning in sheet.warnings %}<p class="warning">{{ warning }}</p>{% endfor %}
<dl>{% for label, text in sheet.facts.items() %}<dt>{{ label }}</dt><dd>{{ text }}</dd>{% endfor %}</dl>
{% macro table_with_notes(part) %}
<table>
<tr>{% for cell in part.table[0] %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.table[1:] %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% for note in part.notes %}<p class="note">{{ note }}</p>{% endfor %}
{% endmacro %}
{{ table_with_notes(sheet) }}
{% for section in sheet.sections %}<h2>{{ section.title }}</h2>{{ table_with_notes(section) }}{% endfor %}
{% for plot in plots %}{{ plot | safe }}{% endfor %}
</body>
</html>
"""


def render(sheet: Sheet, figures: Sequence[Figure]) -> str:
    """Returns the page's HTML."""
    plots = [each.to_html(full_html=False, include_plotlyjs=False, config=_CONFIG) for each in figures]
    template = jinja2.Environment(autoescape=True).from_string(_TEMPLATE)
    return template.render(sheet=sheet, plots=plots, plotly=get_plotlyjs())
