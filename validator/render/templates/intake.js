// Filters and sorts the list of uploads. If scripts are disabled, the form stays hidden and all rows are displayed.
for (const form of document.querySelectorAll(".vecheck .filterable-list > form[hidden]")) {
  const list = form.nextElementSibling;
  const rows = [...list.children];
  const { search: searchInput, show: filterSelect, sort: sortSelect, shown: countOutput } = form.elements;
  const { compare } = new Intl.Collator("en", { numeric: true });
  const verdicts = ["valid", "invalid", "suspect", "unchecked"];

  // "valid" is a substring of "invalid", so a verdict is compared with the row's verdict and never with its text.
  const matchesTerm = (row, term) => {
    const [verdict] = row.dataset.marks.split(" ");
    if (verdicts.includes(term)) return term === verdict;
    return verdict.startsWith(term) || row.querySelector("summary").textContent.replace(verdict, "").toLowerCase().includes(term);
  };
  const filterRows = () => {
    const searchTerms = searchInput.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const matchesFilter = !filterSelect.value || row.dataset.marks.split(" ").includes(filterSelect.value);
      row.hidden = !(matchesFilter && searchTerms.every((term) => matchesTerm(row, term)));
    }
    countOutput.value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} shown`;
  };
  const sortRows = () => {
    const sortKey = sortSelect.value;
    list.append(...rows.toSorted((left, right) => compare(left.dataset[sortKey], right.dataset[sortKey])));
  };

  form.addEventListener("input", filterRows);
  sortSelect.addEventListener("change", sortRows);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
  filterRows();
}
