package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/dedup/dedup"
)

// A partnerClient calls the provider, the event bus and the mailer. Each answers with an id.
type partnerClient struct{ url string }

var errDeclined = errors.New("the card was declined")

func (c partnerClient) charge(ctx context.Context, key string, order int64, p payment) (string, error) {
	id, err := c.post(ctx, "charges", order, url.Values{"key": {key}, "card": {p.Card}, "cents": {fmt.Sprint(p.Cents)}})
	if errors.Is(err, errDeclined) {
		return "", dedup.Final("declined", err)
	}
	return id, err
}

func (c partnerClient) publish(ctx context.Context, eventID string, order int64) (string, error) {
	return c.post(ctx, "events", order, url.Values{"id": {eventID}})
}

func (c partnerClient) mail(ctx context.Context, order int64) (string, error) {
	return c.post(ctx, "mails", order, url.Values{})
}

func (c partnerClient) post(ctx context.Context, path string, order int64, form url.Values) (id string, err error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	form.Set("order", fmt.Sprint(order))
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+"/partners/"+path, strings.NewReader(form.Encode()))
	if err != nil {
		return "", err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	switch resp.StatusCode {
	case http.StatusOK:
		body, err := io.ReadAll(resp.Body)
		return string(body), err
	case http.StatusPaymentRequired:
		return "", errDeclined
	case http.StatusUnprocessableEntity:
		return "", fmt.Errorf("%s: %w", req.URL, dedup.ErrMismatch)
	default:
		return "", fmt.Errorf("%s: %s", req.URL, resp.Status)
	}
}
