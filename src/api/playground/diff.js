// Finds the words that two answers do not share.

/** @typedef {{text: string, differs: boolean}} Run */

/** The table grows with the square of this. Later words are left unmarked. */
const MOST_WORDS = 2000;

/**
 * Splits both texts into runs, by their longest common subsequence of words.
 * @param {string} first
 * @param {string} second
 * @returns {Run[][]}
 */
export function compare(first, second) {
  const pieces = [first, second].map((text) => text.match(/\s*(?:[\p{L}\p{N}]+|\S)/gu) ?? []);
  const [a, b] = pieces.map((words) => words.slice(0, MOST_WORDS).map((piece) => piece.trim()));
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const differs = [a, b].map((words) => words.map(() => true));
  for (let i = 0, j = 0; i < a.length && j < b.length; ) {
    if (a[i] === b[j]) differs[0][i++] = differs[1][j++] = false;
    else if (common[i + 1][j] >= common[i][j + 1]) i++;
    else j++;
  }
  return pieces.map((words, side) => join(words, differs[side]));
}

/**
 * @param {string[]} pieces
 * @param {boolean[]} differs
 * @returns {Run[]}
 */
function join(pieces, differs) {
  const runs = [{ text: "", differs: false }];
  pieces.forEach((piece, index) => {
    const last = runs[runs.length - 1];
    if (last.differs === Boolean(differs[index])) last.text += piece;
    else if (last.differs) runs.push({ text: piece, differs: false });
    else {
      // A mark starts at its first word, and not at the space before it.
      const word = piece.trimStart();
      last.text += piece.slice(0, -word.length);
      runs.push({ text: word, differs: true });
    }
  });
  return runs;
}
