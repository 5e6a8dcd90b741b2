package deduphttp_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/deduptest"
	"github.com/dedup/dedup/middleware/deduphttp"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A watchedServer is a real server, whose writer has the optional methods that a recorder lacks.
type watchedServer struct {
	*httptest.Server
	t       *testing.T
	reports chan deduphttp.Report
}

func startWatched(t *testing.T, handle http.HandlerFunc) *watchedServer {
	s := &watchedServer{t: t, reports: make(chan deduphttp.Report, 1)}
	report := deduphttp.ReportOnly(func(_ context.Context, r deduphttp.Report) { s.reports <- r })
	s.Server = httptest.NewServer(deduphttp.Idempotency(deduptest.New(t).Guard, deduphttp.Everyone, report)(handle))
	s.Client().Timeout = time.Minute
	t.Cleanup(s.Close)
	return s
}

func (s *watchedServer) post() *http.Response {
	r, err := http.NewRequestWithContext(s.t.Context(), http.MethodPost, s.URL, nil)
	must(s.t, err)
	r.Header.Set("Idempotency-Key", "k")
	resp, err := s.Client().Do(r)
	must(s.t, err)
	return resp
}

func TestReportOnlySeesEachWayToAnswer(t *testing.T) {
	for name, tc := range map[string]struct {
		handle http.HandlerFunc
		want   string
	}{
		"early hints": {func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusBadGateway)
		}, "502 run, 502 run, "},
		"ReadFrom": {func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "3")
			_, _ = w.(io.ReaderFrom).ReadFrom(strings.NewReader("tea"))
		}, "200 run, 200 replay, "},
		"Hijack": {func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprint(conn, "HTTP/1.0 201 Created\r\n\r\n")
		}, "101 run, 101 no-response, "},
	} {
		t.Run(name, func(t *testing.T) {
			s := startWatched(t, tc.handle)
			got := ""
			for range 2 {
				s.post().Body.Close()
				report := <-s.reports
				got += fmt.Sprint(report.Status, " ", report.Would, ", ")
			}
			if got != tc.want {
				t.Errorf("the reports say %q, want %q", got, tc.want)
			}
		})
	}
}

func TestAFlushReachesTheClientUnderReportOnly(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		w := httptest.NewRecorder()
		s.protect(afterReading(func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush() })).ServeHTTP(w, keyed("k"))
		if !w.Flushed {
			s.Error("the client's writer was not flushed")
		}
		l.wantWould("run")
	})
}

// The server removes the files of its own request only, and the handler has a copy.
func TestReportOnlyLeavesNoUploadOnDisk(t *testing.T) {
	folder := t.TempDir()
	t.Setenv("TMPDIR", folder)
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		s.work = func(w http.ResponseWriter, r *http.Request) {
			must(s, r.ParseMultipartForm(0))
			files, _ := os.ReadDir(folder)
			fmt.Fprint(w, len(files))
		}
		const upload = "--b\r\nContent-Disposition: form-data; name=scan; filename=a\r\n\r\ntea\r\n--b--\r\n"
		s.want(post("/pay", upload, "Idempotency-Key", "k", "Content-Type", "multipart/form-data; boundary=b"), "200 1$")
		l.wantWould("run")
		if files, _ := os.ReadDir(folder); len(files) > 0 {
			s.Errorf("left %v", files)
		}
	})
}

// Fiber gives a request's buffer to the next request as soon as the handler has returned.
func TestNoCheckReadsABufferThatAFrameworkHasTakenBack(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		for _, overwritten := range []string{"item=jam", "item=ham"} {
			buffer := []byte("item=tea")
			r := keyed("k")
			r.Body = outcome.HeldBody(buffer)
			s.send(r)
			copy(buffer, overwritten)
		}
		l.wantWould("run", "replay")
	})
}

func TestReportsStayInTheBackgroundAndOutliveTheirRequests(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Idempotency(s.g, user, deduphttp.ReportOnly(func(ctx context.Context, _ deduphttp.Report) {
			time.Sleep(time.Second)
			must(s, ctx.Err())
		}))
		for n := range 1100 { // more than may be open at once
			ctx, cancel := context.WithCancel(s.Context())
			start := time.Now()
			s.send(post("/pay", "no key").WithContext(ctx))
			cancel()
			if waited := time.Since(start); waited > 0 {
				s.Fatalf("request %d waited for %v", n, waited)
			}
			time.Sleep(time.Second)
			synctest.Wait()
		}
	})
}

func TestAnInnerModesRefusalWouldFreeTheKey(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s).idempotency()
		watch, lock := s.protect, deduphttp.Lock(s.g, user, "pay", deduphttp.Window(time.Hour))
		s.protect = func(next http.Handler) http.Handler { return watch(lock(next)) }
		s.want(keyed("first"), "201 $")
		s.want(keyed("k"), "409 ")
		s.want(keyed("k"), "409 ")
		l.wantWould("run", "run", "run")
	})
}

// An owner that the real mode found would change the key under which it records the event.
func TestAWatchedWebhookLeavesNoOwnerForTheRealMode(t *testing.T) {
	onSite(t, func(s *site) {
		l := reporting(s)
		s.protect = deduphttp.Webhook(s.g, "bank", formField("item"), l.option())
		s.send(keyed("k"))
		l.wantWould("run")
		must(s, s.g.Transition(s.Context(), dedup.Key("webhook-owner", "bank", "tea"), "", "another endpoint"))
	})
}
