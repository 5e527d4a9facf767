module.exports = { title: "Garden" };
