package bench

import (
	"context"
	"html/template"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/dedupotel"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// postForm calls h in this process with a browser's form, whose field phone has the key.
func postForm(h http.Handler, note string, status int) call {
	return func(ctx context.Context, key string) error {
		r := httptest.NewRequestWithContext(ctx, http.MethodPost, "/sms", strings.NewReader("phone="+key+"&note="+note))
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		r.Header.Set("Accept", "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8")
		r.Pattern = "POST /sms"
		w := httptest.NewRecorder()
		h.ServeHTTP(w, r)
		return expect(w.Code == status, nil)
	}
}

func BenchmarkLockKey(b *testing.B) {
	phone := func(r *http.Request) string { return strings.ReplaceAll(r.PostFormValue("phone"), " ", "") }
	send := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write([]byte(phone(r))) })
	for _, size := range []struct{ name, note string }{{"small", "hi"}, {"100KB", strings.Repeat("a+note+", 14_000)}} {
		b.Run(size.name, func(b *testing.B) {
			f := onRedis(b)
			f.add("SetNX in the handler", postForm(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if err := setNX(f.client)(r.Context(), phone(r)); err != nil {
					http.Error(w, err.Error(), http.StatusConflict)
					return
				}
				send(w, r)
			}), size.note, http.StatusOK))
			f.add("Lock with LockKey", postForm(deduphttp.Lock(f.guard, deduphttp.Everyone, "sms", deduphttp.LockKey(phone))(send), size.note, http.StatusOK))
			f.compare()
		})
	}
}

// BenchmarkRefusal turns away a form without its token, which needs no store. So the page and the metric are most of the work.
func BenchmarkRefusal(b *testing.B) {
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	refusals, err := meters.Meter("app").Int64Counter("refusals")
	must(b, err)
	observer, err := dedupotel.NewObserver(dedupotel.Options{MeterProvider: meters})
	must(b, err)
	page := template.Must(template.New("").Parse(`<!doctype html><meta charset="utf-8"><title>{{.}}</title><p>{{.}}</p>`))
	protected := func(opts ...dedup.Option) call {
		form := deduphttp.NewForm(storetest.Open(b, "memory://", opts...), deduphttp.Everyone, "sms")
		return postForm(form.Protect(takeOrder), "hi", http.StatusBadRequest)
	}

	f := field{b: b}
	f.add("a template and a counter", postForm(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("token") == "" {
			refusals.Add(r.Context(), 1, metric.WithAttributes(attribute.String("route", r.Pattern), attribute.String("reason", "missing-token")))
			w.WriteHeader(http.StatusBadRequest)
			_ = page.Execute(w, "Load the form again.")
		}
	}), "hi", http.StatusBadRequest))
	f.add("Form, with dedupotel", protected(dedup.WithObserver(observer)))
	f.add("Form, with no observer", protected())
	f.compare()
}
