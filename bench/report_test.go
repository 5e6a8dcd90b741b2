package bench

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// BenchmarkReportOnly times one client's requests over loopback, as the client sees them. A turn has fewer
// requests than may be open as checks, so that none takes the cheaper way of an unchecked one.
func BenchmarkReportOnly(b *testing.B) {
	const perTurn = 500
	f := onRedis(b)
	dead := testserver.StartRedis(b, testserver.Options{})
	onDead := storetest.Open(b, "redis://"+dead.Addr+"?timeout=1s", dedup.WithLogger(slog.New(slog.DiscardHandler)))
	dead.Kill()
	goredis.SetLogger(&logging.VoidLogger{}) // which would print each failed dial

	var open sync.WaitGroup
	reportOnly := func(g *dedup.Guard, want string) http.Handler {
		return deduphttp.Idempotency(g, deduphttp.Everyone, deduphttp.ReportOnly(func(_ context.Context, r deduphttp.Report) {
			defer open.Done()
			if r.Would != want {
				b.Errorf("the report is %+v, want %s", r, want)
			}
		}))(takeOrder)
	}
	contenders := []struct {
		name    string
		handler http.Handler
	}{
		{"unprotected", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			defer open.Done()
			takeOrder(w, r)
		})},
		{"a hash, and SetNX in the background", reportByHand(f.client, takeOrder, open.Done)},
		{"ReportOnly", reportOnly(f.guard, "run")},
		{"ReportOnly, store down", reportOnly(onDead, "unavailable")},
	}

	var sent atomic.Int64
	fmt.Printf("\n%-38s %9s %9s %9s %9s\n", b.Name(), "bytes", "gap", "p50", "p99")
	// With no gap, large requests come faster than their digests can be worked out in the background.
	for _, load := range []struct {
		items int
		gap   time.Duration
	}{{1, 0}, {3500, 0}, {3500, 4 * time.Millisecond}} {
		body := orderOf(load.items)
		took := make([][]time.Duration, len(contenders))
		for range *rounds {
			for i, c := range contenders {
				server := httptest.NewServer(c.handler)
				open.Add(perTurn)
				for range perTurn {
					began := time.Now()
					must(b, postTo(b.Context(), server, fmt.Sprint(sent.Add(1)), body, http.StatusOK))
					took[i] = append(took[i], time.Since(began))
					time.Sleep(load.gap)
				}
				open.Wait()
				server.Close()
			}
		}
		for i, c := range contenders {
			slices.Sort(took[i])
			fmt.Printf("  %-36s %9d %9v %9v %9v\n", c.name, len(body), load.gap,
				took[i][len(took[i])/2].Round(time.Microsecond), took[i][len(took[i])*99/100].Round(time.Microsecond))
		}
	}
}

// BenchmarkReportOnlyWork waits for each check, so that the work in the background counts too.
func BenchmarkReportOnlyWork(b *testing.B) {
	f := onRedis(b)
	var open sync.WaitGroup
	report := deduphttp.ReportOnly(func(_ context.Context, r deduphttp.Report) {
		defer open.Done()
		if r.Would != "run" {
			b.Errorf("the report is %+v", r)
		}
	})
	for _, sent := range []httpBody{smallObjects("small", 100), smallObjects("100KB", 100_000)} {
		postAndWait := func(h http.Handler) call {
			return func(ctx context.Context, key string) error {
				open.Add(1)
				defer open.Wait()
				return sent.postTo(h)(ctx, key)
			}
		}
		handler := sent.handler(result)
		ours := deduphttp.Idempotency(f.guard, deduphttp.Everyone, report)(handler)
		f.alone(sent.name, postAndWait(reportByHand(f.client, handler, open.Done)), postAndWait(ours))
	}
}

// reportByHand hashes the body as next reads it, and asks Redis in the background.
func reportByHand(client *goredis.Client, next http.Handler, done func()) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		hash := sha256.New()
		r.Body = io.NopCloser(io.TeeReader(r.Body, hash))
		next.ServeHTTP(w, r)
		key := sentKey(r)
		go func() {
			defer done()
			client.SetNX(context.Background(), key, hash.Sum(nil), ttl)
		}()
	})
}

var takeOrder = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	_, _ = w.Write(result)
})

func orderOf(items int) []byte {
	const item = `{"sku": "A-100", "count": 2}`
	return []byte(`{"items": [` + strings.Repeat(item+",", items-1) + item + `], "cents": 4200}`)
}

func postTo(ctx context.Context, server *httptest.Server, key string, body []byte, status int) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {key}}
	response, err := server.Client().Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	return expect(response.StatusCode == status, errOf(io.Copy(io.Discard, response.Body)))
}
