package frameworks

import (
	"net/http"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	echo5 "github.com/labstack/echo/v5"
)

// The lines of docs/from-spring.md are here to be compiled.

var once func(http.Handler) http.Handler

var _ = func(r chi.Router, placeOrder http.HandlerFunc) {
	r.With(once).Post("/orders", placeOrder)
}

var _ = func(r *gin.Engine, placeOrder gin.HandlerFunc) {
	r.POST("/orders", Gin(once), placeOrder)
}

var _ = func(e *echo5.Echo, placeOrder echo5.HandlerFunc) {
	e.POST("/orders", placeOrder, Echo5(once))
}
