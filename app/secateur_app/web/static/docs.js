document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // or it would call swagger.io
});
