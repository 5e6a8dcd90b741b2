package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/gin-gonic/gin"
	"github.com/gofiber/fiber/v3"
	"github.com/labstack/echo/v5"

	"github.com/dedup/dedup/middleware/dedupecho"
	"github.com/dedup/dedup/middleware/dedupfiber"
	"github.com/dedup/dedup/middleware/dedupgin"
)

// A framework serves two routes on a listener. One has dedup's Idempotency before the handler, and the
// other has the hand-written way in its handler. Both decode an order, and answer with it.
type framework func(f *redisField, listener net.Listener) error

// BenchmarkFrameworks posts JSON over loopback. Echo 4 has the code of Echo 5, and is left out.
func BenchmarkFrameworks(b *testing.B) {
	const item = `{"sku": "A-100", "count": 2}`
	for _, with := range []struct {
		name  string
		serve framework
	}{{"Gin", serveGin}, {"Echo", serveEcho}, {"Fiber", serveFiber}} {
		for _, size := range []struct {
			name  string
			items int
		}{{"small", 1}, {"100KB", 3400}} {
			body := []byte(`{"items": [` + strings.Repeat(item+", ", size.items-1) + item + `]}`)
			b.Run(with.name+"/"+size.name, func(b *testing.B) {
				f := onRedis(b)
				f.mostCallers = 8
				listener, err := net.Listen("tcp", "127.0.0.1:0")
				must(b, err)
				defer listener.Close()
				go func() { _ = with.serve(f, listener) }() // A failure shows in the calls.
				f.add("SetNX, then a script", postOrder(b, listener, "/hand", body))
				f.add("Idempotency", postOrder(b, listener, "/dedup", body))
				f.compare()
			})
		}
	}
}

func postOrder(b *testing.B, listener net.Listener, path string, body []byte) call {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}
	b.Cleanup(client.CloseIdleConnections)
	return func(ctx context.Context, key string) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+listener.Addr().String()+path, bytes.NewReader(body))
		if err != nil {
			return err
		}
		request.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {key}}
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		size, err := io.Copy(io.Discard, response.Body)
		return expect(response.StatusCode == http.StatusOK && size > 0, err)
	}
}

// confirmOrder is the handler's work in each framework.
func confirmOrder(body []byte) ([]byte, error) {
	var order struct {
		Items []struct {
			SKU   string
			Count int
		}
	}
	if err := json.Unmarshal(body, &order); err != nil {
		return nil, err
	}
	return json.Marshal(order)
}

// confirmOnce is that work, protected by hand.
func (f *redisField) confirmOnce(ctx context.Context, key string, body []byte) ([]byte, error) {
	answer, _, err := answerOnce(ctx, f.client, key, body, func() ([]byte, error) { return confirmOrder(body) })
	return answer, err
}

// respond answers a request of net/http with what confirm makes of its body.
func respond(w http.ResponseWriter, r *http.Request, confirm func([]byte) ([]byte, error)) error {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return err
	}
	answer, err := confirm(body)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return errOf(w.Write(answer))
}

func (f *redisField) respondOnce(w http.ResponseWriter, r *http.Request) error {
	return respond(w, r, func(body []byte) ([]byte, error) {
		return f.confirmOnce(r.Context(), r.Header.Get("Idempotency-Key"), body)
	})
}

func serveGin(f *redisField, listener net.Listener) error {
	gin.SetMode(gin.ReleaseMode)
	fail := func(c *gin.Context, err error) {
		if err != nil {
			c.AbortWithStatus(http.StatusInternalServerError)
		}
	}
	router := gin.New()
	router.POST("/hand", func(c *gin.Context) { fail(c, f.respondOnce(c.Writer, c.Request)) })
	router.POST("/dedup", dedupgin.Idempotency(f.guard, dedupgin.Everyone), func(c *gin.Context) { fail(c, respond(c.Writer, c.Request, confirmOrder)) })
	return http.Serve(listener, router)
}

func serveEcho(f *redisField, listener net.Listener) error {
	router := echo.New()
	router.POST("/hand", func(c *echo.Context) error { return f.respondOnce(c.Response(), c.Request()) })
	router.POST("/dedup", func(c *echo.Context) error { return respond(c.Response(), c.Request(), confirmOrder) }, dedupecho.Idempotency(f.guard, dedupecho.Everyone))
	return http.Serve(listener, router)
}

func serveFiber(f *redisField, listener net.Listener) error {
	send := func(c fiber.Ctx, answer []byte, err error) error {
		if err != nil {
			return err
		}
		return c.Type("json").Send(answer)
	}
	app := fiber.New()
	app.Post("/hand", func(c fiber.Ctx) error {
		answer, err := f.confirmOnce(c.Context(), c.Get("Idempotency-Key"), c.Body())
		return send(c, answer, err)
	})
	app.Post("/dedup", dedupfiber.Idempotency(f.guard, dedupfiber.Everyone), func(c fiber.Ctx) error {
		answer, err := confirmOrder(c.Body())
		return send(c, answer, err)
	})
	return app.Listener(listener, fiber.ListenConfig{DisableStartupMessage: true})
}
