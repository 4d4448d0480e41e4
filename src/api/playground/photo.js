// Reads the file that the user has chosen.

/** The kinds that the server reads. A file whose name has no ending has no type. */
const TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif", "image/bmp", "image/tiff", ""];

/**
 * @param {File} file
 * @param {boolean} isOnDisk
 * @returns {Promise<import("./state.js").Photo>} It fails with a message for the user.
 */
export async function readPhoto(file, isOnDisk) {
  if (!TYPES.includes(file.type)) {
    const isOfOtherKind = file.type.startsWith("image/");
    const advice = isOfOtherKind ? " that the server reads. Use JPEG, PNG, WebP, GIF, BMP or TIFF" : "";
    throw new Error(`${file.name} is not a picture${advice}.`);
  }
  const url = await dataUrl(file);
  const picture = Object.assign(new Image(), { src: url });
  const canBeShown = await new Promise((resolve) => {
    picture.onload = () => resolve(true);
    picture.onerror = () => resolve(false);
  });
  if (!canBeShown && file.type !== "image/tiff") throw new Error(`${file.name} is not a picture, or is damaged.`);
  return { name: file.name, type: file.type || "image/jpeg", url, isOnDisk, canBeShown };
}

/**
 * @param {File} file
 * @returns {Promise<string>}
 */
function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
