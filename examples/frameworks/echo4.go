package frameworks

import (
	"net/http"

	"github.com/labstack/echo/v4"
)

// Echo4 adapts one of deduphttp's middlewares. With echo.WrapMiddleware alone, a
// returned error is rendered too late, and would be taken for an empty 200.
func Echo4(protect func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return echo.WrapMiddleware(protect)(func(c echo.Context) error {
			err := next(c)
			if err != nil {
				c.Error(err)
			}
			return err
		})
	}
}
