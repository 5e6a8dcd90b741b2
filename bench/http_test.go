package bench

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// BenchmarkHTTP posts a small JSON order over loopback, to a handler that does next to nothing.
func BenchmarkHTTP(b *testing.B) {
	f := onRedis(b)
	post := func(h http.Handler) call {
		server := httptest.NewServer(h)
		b.Cleanup(server.Close)
		server.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = 1024
		return func(ctx context.Context, key string) error {
			body := `{"order": "` + key + `", "items": [{"sku": "A-100", "count": 2}], "cents": 4200}`
			return postTo(ctx, server, key, []byte(body), http.StatusOK)
		}
	}
	memory := storetest.Open(b, "memory://?retention=2s")
	f.add("unprotected", post(takeOrder))
	f.add("Lock, memory", post(deduphttp.Lock(memory, deduphttp.Everyone, "order")(takeOrder)))
	f.add("Idempotency, memory", post(deduphttp.Idempotency(memory, deduphttp.Everyone)(takeOrder)))
	f.add("Lock, Redis", post(deduphttp.Lock(f.guard, deduphttp.Everyone, "order")(takeOrder)))
	f.add("Idempotency, Redis", post(deduphttp.Idempotency(f.guard, deduphttp.Everyone)(takeOrder)))
	f.compare()
}
