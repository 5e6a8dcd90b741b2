package frameworks

import (
	"net/http"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/gofiber/fiber/v3"
	"github.com/labstack/echo/v5"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/middleware/dedupecho"
	"github.com/dedup/dedup/middleware/dedupfiber"
	"github.com/dedup/dedup/middleware/dedupgin"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// The snippets of docs/reference/frameworks.md are here to be compiled. The doc tests check that the page has the same text.
var _ = []any{ginRoutes, echoRoutes, fiberRoutes, chiRoutes}

var (
	charge, sendCode, placeOrder, verifySignature, handleEvent gin.HandlerFunc
	eventID                                                    func(*gin.Context) string
)

func ginRoutes(r *gin.Engine, guard *dedup.Guard) {
	user := func(c *gin.Context) string { return c.GetString("user") } // set by your authentication
	r.POST("/payments", dedupgin.Idempotency(guard, user, deduphttp.Resumable()), charge)
	r.POST("/sms", dedupgin.Lock(guard, user, "sms"), sendCode)
	r.POST("/hooks/stripe", verifySignature, dedupgin.Webhook(guard, "stripe", eventID), handleEvent)

	checkout := dedupgin.NewForm(guard, user, "checkout")
	r.GET("/order/token", checkout.IssueToken) // or checkout.HiddenInput(c) in a page
	r.POST("/order", checkout.Protect, placeOrder)
}

func echoRoutes(e *echo.Echo, guard *dedup.Guard, user dedupecho.Caller, charge echo.HandlerFunc) {
	e.POST("/charges", charge, dedupecho.Idempotency(guard, user))
}

func fiberRoutes(app *fiber.App, guard *dedup.Guard, user dedupfiber.Caller, charge fiber.Handler) {
	app.Post("/charges", dedupfiber.Idempotency(guard, user), charge)
}

func chiRoutes(r chi.Router, guard *dedup.Guard, user deduphttp.Caller, charge http.HandlerFunc) {
	r.With(deduphttp.Idempotency(guard, user)).Post("/charges", charge)
}
