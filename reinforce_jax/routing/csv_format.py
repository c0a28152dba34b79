"""Parsing of CSV instances, which have one row for each point. Ambiguous input raises `ValueError`."""

import csv
import re
from collections.abc import Mapping, Sequence

from reinforce_jax.routing.instances import Instance

type Columns = Mapping[str, str] | Sequence[str]  # roles by column name, or the roles of all columns in order
type _Rows = dict[int, list[str]]  # cells by line number
type _Table = dict[str, dict[int, str]]  # cells by role and line number

_UNITS_AND_PUNCTUATION = re.compile(r"\(.*?\)|\[.*?\]|[\W_]")  # removed from a column name before it is matched
_ROLES = re.compile(
    r"(?P<x>x(coord(inate)?|pos)?|(coord(inate)?|pos)x|east(ing)?)|(?P<latitude>lat(itude)?)|"
    r"(?P<y>y(coord(inate)?|pos)?|(coord(inate)?|pos)y|north(ing)?)|(?P<longitude>lon(g(itude)?)?|lng)|"
    r"(?P<demand>demands?)|(?P<capacity>(vehicle)?capacity)|(?P<depot>(is)?depot(flag)?)|"
    r"(?P<id>(node|city|cust(omer)?|stop|point)?(id|no|nr|number)|node|index)|(?P<ignore>ignore|unnamed0)"
)
_HINT = f"Give --columns NAME=ROLE or, if headerless, all roles in order. The roles are {', '.join(_ROLES.groupindex)}."
_CONSTRAINT_NAME = r"z(coord.*)?|.*(time|window|earliest|latest|deadline|pickup).*|(due|ready|service|tw).*|open|start"
_SUMMARY_LABEL = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_UNIT_OR_MISSING = re.compile(r"(?<=\d)( ?[a-z%]{1,3}$|:\d\d.*)|^(-|n/?a|nan|null|none)$", re.IGNORECASE)
_NUMBER_TEMPLATE = r"[-+−]?((\d+|[1-9]\d?\d?([{group} '’]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
_NUMBERS = {mark: re.compile(_NUMBER_TEMPLATE.format(mark=mark, group=group)) for mark, group in (".,", ",.")}
_ANY_NUMBER = re.compile("|".join(regex.pattern for regex in _NUMBERS.values()))


def parse_csv(text: str, metric: str | None, capacity: float | None, columns: Columns) -> Instance:
    aliases = {str(name): role for name, role in columns.items()} if isinstance(columns, Mapping) else {}
    ordered_roles = [] if aliases else list(columns)
    delimiter, header, rows = _split_header_and_rows(text, aliases, requires_points=bool(ordered_roles))
    header = ordered_roles or _infer_header(header, rows, delimiter, not aliases and metric != "great_circle")
    _validate_layout(header, rows, delimiter, aliases)
    table, labels = _select_columns(header, rows, aliases, capacity)
    axes = ["y", "x"] if metric == "great_circle" else ["x", "y"]  # as in GIS files, x is the longitude
    needs_degrees = metric in ("great_circle", "GEO") or "latitude" in aliases.values() or not table.keys() >= {*axes}
    if needs_degrees and table.keys() >= {"latitude", "longitude"}:
        axes, metric = ["latitude", "longitude"], metric or "great_circle"
    numbers = _parse_numbers(table, axes, delimiter, metric)
    if len(capacities := {*numbers.get("capacity", []), capacity} - {None}) > 1:
        raise ValueError(f"It has the capacities {capacities}. The policy supports one vehicle type: give one.")
    if ("demand" in table) != bool(capacities):
        raise ValueError("Vehicles need both --capacity and a column of demands (--columns NAME=demand).")
    if len(depot_lines := _find_depot_lines(table, labels, first_line=min(rows))) > 1 and capacities:
        raise ValueError(f"Lines {depot_lines} may each be the depot. Keep one, and mark it in is_depot.")
    points, depot = list(zip(*map(numbers.get, axes), strict=True)), list(rows).index(depot_lines[0])
    nodes = _parse_ids(table["id"]) if "id" in table else range(1, len(rows) + 1)
    return Instance(points, numbers.get("demand"), next(iter(capacities), None), depot, metric or "euclidean", nodes)


def _split_header_and_rows(text: str, aliases: dict, requires_points: bool) -> tuple[str, list[str], _Rows]:
    splits = {delimiter: _read_rows(text, delimiter, aliases, strict=False) for delimiter in "\t;|, "}
    splits = {key: rows for key, rows in splits.items() if not requires_points or any(map(_is_point, rows.values()))}
    with_header = [(key, line) for key, rows in splits.items() for line in rows if _is_header(rows[line], aliases)]
    without_header = [(key, 0) for key, rows in splits.items() if all(len(row) > 1 for row in rows.values())]
    delimiter, header_line = (with_header or without_header or [(",", 0)])[0]
    rows = _read_rows(text, delimiter, aliases, strict=True)
    header = rows.pop(header_line, [])
    rows = {line: row for line, row in rows.items() if _is_point(row) or (line > header_line and row != header)}
    if not rows or min(rows) < header_line:
        raise ValueError("It has no coordinates, or some above its header. Give a header, then a row for each point.")
    return delimiter, [name.removeprefix("# ") for name in header], rows


def _read_rows(text: str, delimiter: str, aliases: dict, strict: bool) -> _Rows:
    lines = (line.replace('"', "") if line.startswith("# ") else line.rstrip(" ") + "\n" for line in text.split("\n"))
    reader, rows, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), {}, 1
    try:
        for cells in reader:
            if strict and any(_is_point(part.split(delimiter)) for cell in cells for part in cell.split("\n")[1:]):
                raise csv.Error("a quoted cell contains other rows")
            row = [" ".join(cell.split()) for cell in cells]
            while row and not row[-1]:
                row.pop()
            is_comment = not row or row[0] == "#" or (row[0].startswith(("# ", "sep=")) and not _is_point(row[1:]))
            if not is_comment or _is_header(row, aliases):  # np.savetxt writes the header as a comment
                rows[line] = row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"Line {line} is not CSV ({error}). Check its quotes, or save the table as CSV.") from error
    return rows


def _infer_header(header: list[str], rows: _Rows, delimiter: str, allows_default: bool) -> list[str]:
    first_row, width = rows[min(rows)], max(map(len, rows.values()))
    has_ids = any(all(row[0] == str(index) for index, row in enumerate(rows.values(), start)) for start in (0, 1))
    if delimiter == " " and header[:1] == ["#"] and (len(header) > width or not has_ids):
        return header[1:]  # the # is np.savetxt's comment prefix, not the name of an id column
    # A first row such as 0,1, or 1,2 above decimals, may be the column numbers that pandas writes.
    starts = (0, 1) if sum("." in "".join(row) for row in rows.values()) == len(rows) - 1 > 0 else (0,)
    is_numbered = any(first_row == [str(start + index) for index in range(width)] for start in starts)
    uses_default = allows_default and not header and not is_numbered and any(map(_ANY_NUMBER.fullmatch, first_row))
    return {2: ["x", "y"], 3: ["id", "x", "y"] if has_ids else []}.get(len(first_row), []) if uses_default else header


def _validate_layout(header: list[str], rows: _Rows, delimiter: str, aliases: dict) -> None:
    if not _is_header(header, aliases):
        raise ValueError(f"Its first row, {rows[min(rows)]}, does not identify the coordinates. {_HINT}")
    width = max(map(len, rows.values()))
    for line, row in rows.items():
        if len(row) > len(header) or (delimiter == " " and width < len(header)):  # spaces may have split a name
            raise ValueError(f"Line {line} has {len(row)} cells, for {header}. Check its quotes, or list --columns.")
        if row[0].startswith("# ") or any(map(_SUMMARY_LABEL.fullmatch, row)):
            raise ValueError(f"Line {line} looks like a total or a comment. Remove it, or rename the point.")
    if invalid := [pair for pair in aliases.items() if pair[0] not in header or pair[1] not in _ROLES.groupindex]:
        raise ValueError(f"{invalid[0]} is not a name from {header} and a role. {_HINT}")


def _select_columns(header: list[str], rows: _Rows, aliases: dict, capacity: float | None) -> tuple[_Table, list]:
    titles = [_UNITS_AND_PUNCTUATION.sub("", aliases.get(name, name).lower()) for name in header]
    roles = [_get_role(titles[0] or "ignore"), *map(_get_role, titles[1:])]  # pandas and R leave their index unnamed
    table, labels = {}, []  # labels are the (line, cell) pairs that may name the depot
    for index, (name, title, role) in enumerate(zip(header, titles, roles, strict=True)):
        cells = {line: row[index] if index < len(row) else "" for line, row in rows.items()}
        values = list(filter(None, (_UNIT_OR_MISSING.sub("", cell) for cell in cells.values())))
        is_numeric = values and 2 * sum(1 for value in values if _ANY_NUMBER.fullmatch(value)) >= len(values)
        is_constraint = re.fullmatch(_CONSTRAINT_NAME, title) and re.search(r"\d", "".join(values))
        if not role and (is_constraint or (is_numeric and (capacity is not None or "demand" in roles))):
            raise ValueError(f"Column {name!r} may be an unsupported constraint, such as time windows. {_HINT}")
        if role in (None, "id") and "depot" not in roles:
            labels += list(cells.items())
        if role and role != "ignore" and (role != "id" or title == "id" or "id" not in titles):
            if role in table or (title in ("no", "nr", "number") and "street" in titles):
                raise ValueError(f"{name!r} is ambiguous as the {role} in {header}. {_HINT}")
            table[role] = cells
    return table, labels


def _find_depot_lines(table: _Table, labels: list[tuple[int, str]], first_line: int) -> list[int]:
    flags, demands = table.get("depot", {}).items(), table.get("demand", {}).items()
    marked = {line for line, flag in flags if not re.fullmatch(r"(?i)[-0.,]*|f|false|no?", flag)}
    marked |= {line for line, label in labels if label.lower() == "depot"}
    mentioned = {line for line, label in labels if re.search(r"(?i)d[eé]p[oô]t|warehouse", label)}
    mentioned &= {line for line, demand in demands if not re.search("[1-9]", demand)}  # a depot has no demand
    return sorted((marked or {first_line}) | mentioned)


def _parse_numbers(table: _Table, axes: list[str], delimiter: str, metric: str | None) -> dict[str, list[float]]:
    roles = [role for role in (*axes, "demand", "capacity") if role in table]
    cells = [(line, cell, role) for role in roles for line, cell in table[role].items()]
    invalid = {mark: [entry for entry in cells if not regex.fullmatch(entry[1])] for mark, regex in _NUMBERS.items()}
    if invalid[mark := min(invalid, key=lambda key: len(invalid[key]))]:  # one decimal mark for the entire file
        raise ValueError("Line {} has {!r} for {}. Give a plain number, or remove the line.".format(*invalid[mark][0]))
    # A point is a decimal mark, except in files with semicolons, which come from locales where it may not be.
    ambiguous = [(line, cell, role) for line, cell, role in cells if "," in cell or (delimiter == ";" and "." in cell)]
    if ambiguous and not any(invalid.values()):
        line, cell, role = ambiguous[0]
        if metric != "great_circle" or role not in axes:  # degrees have no thousands
            raise ValueError(f"Line {line} has {cell!r} for {role}: thousands or decimals? Remove digit grouping.")
        mark = "," if "," in cell else "."
    replacements = str.maketrans(dict.fromkeys(".,'’ ") | {mark: ".", "−": "-"})
    return {role: [float(cell.translate(replacements)) for cell in table[role].values()] for role in roles}


def _parse_ids(cells: dict[int, str]) -> list[int] | list[str]:
    if invalid := [(line, cell) for line, cell in cells.items() if not cell or re.search("[\udc80-\udcff]", cell)]:
        raise ValueError("Line {} has the id {!r}. Give every point an id, in the encoding UTF-8.".format(*invalid[0]))
    are_integers = all(re.fullmatch(r"-?(0|[1-9]\d{0,17})([.,]0{1,2})?", cell) for cell in cells.values())
    return [int(re.split("[.,]", cell)[0]) for cell in cells.values()] if are_integers else list(cells.values())


def _get_role(name: str) -> str | None:
    return match.lastgroup if (match := _ROLES.fullmatch(_UNITS_AND_PUNCTUATION.sub("", name.lower()))) else None


def _is_header(row: list[str], aliases: dict) -> bool:
    roles = {_get_role(aliases.get(name.removeprefix("# "), name)) for name in row}
    return roles >= {"x", "y"} or roles >= {"latitude", "longitude"}


def _is_point(row: list[str]) -> bool:
    return sum(1 for cell in row if _ANY_NUMBER.fullmatch(cell)) >= 2
