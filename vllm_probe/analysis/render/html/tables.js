// Stacks each table that is too wide for its place, so that no column is out of sight.
function fitTables() {
  const tables = [...document.querySelectorAll('table')];
  for (const table of tables) table.classList.remove('stacked');
  const room = ({parentElement: parent}) =>
    parent.clientWidth - 2 * parseFloat(getComputedStyle(parent).paddingLeft);
  for (const table of tables.filter(table => table.offsetWidth > room(table) + 1)) {
    table.classList.add('stacked');
  }
}

fitTables();
addEventListener('resize', fitTables);
addEventListener('toggle', fitTables, true);
