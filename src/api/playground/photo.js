// Reads the file that the user has chosen.

/**
 * @param {File} file
 * @param {boolean} isOnDisk
 * @returns {Promise<import("./state.js").Photo>} It fails with a message for the user.
 */
export async function readPhoto(file, isOnDisk) {
  const url = await dataUrl(file);
  const picture = Object.assign(new Image(), { src: url });
  const canBeShown = await new Promise((resolve) => {
    picture.onload = () => resolve(true);
    picture.onerror = () => resolve(false);
  });
  if (!canBeShown && file.type !== "image/tiff") {
    const isOfOtherKind = file.type.startsWith("image/");
    const kinds = isOfOtherKind ? " that can be read. Use JPEG, PNG, WebP, GIF, BMP or TIFF" : "";
    throw new Error(`${file.name} is not a picture${kinds}.`);
  }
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
