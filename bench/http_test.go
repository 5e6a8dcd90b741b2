package bench

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// BenchmarkHTTP posts a small JSON order over loopback, to a handler that does next to nothing.
func BenchmarkHTTP(b *testing.B) {
	f := onRedis(b)
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 1024}}
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = w.Write(result)
	})
	post := func(h http.Handler) call {
		server := httptest.NewServer(h)
		b.Cleanup(server.Close)
		return func(ctx context.Context, key string) error {
			body := `{"order": "` + key + `", "items": [{"sku": "A-100", "count": 2}], "cents": 4200}`
			request, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader(body))
			if err != nil {
				return err
			}
			request.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {key}}
			response, err := client.Do(request)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			return expect(response.StatusCode == http.StatusOK, errOf(io.Copy(io.Discard, response.Body)))
		}
	}
	memory := storetest.Open(b, "memory://?retention=2s")
	f.add("unprotected", post(handler))
	f.add("Lock, memory", post(deduphttp.Lock(memory, deduphttp.Everyone, "order")(handler)))
	f.add("Idempotency, memory", post(deduphttp.Idempotency(memory, deduphttp.Everyone)(handler)))
	f.add("Lock, Redis", post(deduphttp.Lock(f.guard, deduphttp.Everyone, "order")(handler)))
	f.add("Idempotency, Redis", post(deduphttp.Idempotency(f.guard, deduphttp.Everyone)(handler)))
	f.compare()
}
