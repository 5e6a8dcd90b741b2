package frameworks

import (
	"context"
	"net/http"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/gofiber/fiber/v3"
	echo4 "github.com/labstack/echo/v4"
	"github.com/labstack/echo/v5"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/dedupecho"
	"github.com/dedup/dedup/middleware/dedupecho4"
	"github.com/dedup/dedup/middleware/dedupfiber"
	"github.com/dedup/dedup/middleware/dedupgin"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// A mount serves POST /reset/<token>, with a mode that gets every request, also one that matches no route.
type mount func(*testing.T, *dedup.Guard, deduphttp.IdempotencyOption) string

var mounts = map[string]mount{
	"ServeMux": func(t *testing.T, g *dedup.Guard, option deduphttp.IdempotencyOption) string {
		protect := deduphttp.Idempotency(g, deduphttp.Everyone, option)
		mux := http.NewServeMux()
		mux.Handle("POST /reset/{token}", protect(http.NotFoundHandler()))
		mux.Handle("/folders/{name}/", http.NotFoundHandler())
		return serveHTTP(t, protect(mux))
	},
	"chi": func(t *testing.T, g *dedup.Guard, option deduphttp.IdempotencyOption) string {
		protect := deduphttp.Idempotency(g, deduphttp.Everyone, option)
		router := chi.NewRouter()
		router.Use(protect)
		router.With(protect).Post("/reset/{token}", http.NotFound)
		return serveHTTP(t, router)
	},
	"Gin": func(t *testing.T, g *dedup.Guard, option deduphttp.IdempotencyOption) string {
		router := gin.New()
		router.HandleMethodNotAllowed = true
		router.RedirectTrailingSlash = false
		router.Use(dedupgin.Idempotency(g, dedupgin.Everyone, option))
		router.POST("/reset/:token", func(*gin.Context) {})
		return serveHTTP(t, router)
	},
	"Echo4": func(t *testing.T, g *dedup.Guard, option deduphttp.IdempotencyOption) string {
		protect := dedupecho4.Idempotency(g, dedupecho4.Everyone, option)
		e := echo4.New()
		e.Pre(protect)
		e.Use(protect)
		e.POST("/reset/:token", func(echo4.Context) error { return nil })
		return serveHTTP(t, e)
	},
	"Echo5": func(t *testing.T, g *dedup.Guard, option deduphttp.IdempotencyOption) string {
		protect := dedupecho.Idempotency(g, dedupecho.Everyone, option)
		e := echo.New()
		e.Pre(protect)
		e.Use(protect)
		e.POST("/reset/:token", func(*echo.Context) error { return nil })
		return serveHTTP(t, e)
	},
	"Fiber": func(t *testing.T, g *dedup.Guard, option deduphttp.IdempotencyOption) string {
		protect := dedupfiber.Idempotency(g, dedupfiber.Everyone, option)
		router := fiber.New()
		router.Use(protect)
		router.Post("/reset/:token", protect, func(fiber.Ctx) error { return nil })
		return listen(t, router)
	},
}

func TestNoRouteOfAnEventOrAReportHoldsAPath(t *testing.T) {
	for name, serve := range mounts {
		t.Run(name, func(t *testing.T) {
			routes := make(chan string, 100)
			g := deduptest.New(t, dedup.WithObserver(func(_ context.Context, e dedup.Event) { routes <- e.Route })).Guard
			report := deduphttp.ReportOnly(func(_ context.Context, r deduphttp.Report) { routes <- r.Pattern })

			var seen []string
			// Without a key, each place has one event or report, and the store is not asked.
			for _, option := range []deduphttp.IdempotencyOption{deduphttp.OptionalKey(), report} {
				c := newClient(t, serve(t, g, option))
				for _, method := range []string{http.MethodPost, http.MethodPut, http.MethodConnect} {
					for _, path := range []string{"/reset/secret", "/reset/secret/more", "/folders/secret", "/secret", "//secret/."} {
						c.send(request{method: method, path: path, header: header{"Idempotency-Key": ""}})
						seen = append(seen, <-routes)
						for len(routes) > 0 {
							seen = append(seen, <-routes)
						}
					}
				}
			}
			joined := strings.Join(seen, " ")
			if strings.Contains(joined, "secret") || !strings.Contains(joined, "token") {
				t.Errorf("the routes are %q", seen)
			}
		})
	}
}
