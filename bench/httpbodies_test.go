package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"mime/multipart"
	"net/http"
	"net/url"
	"strings"
)

// This file makes request bodies of about a given size. Writes to a buffer cannot fail, so their errors are dropped.

// jsonBody has a list of what item gives, in an object. Its handler decodes that into the same types.
func jsonBody[T any](name string, size int, indent string, item func(i int) T) httpBody {
	type order struct {
		Items []T `json:"items"`
		Cents int `json:"cents"`
	}
	sent := order{Cents: 4200}
	var content []byte
	for count := 1; len(content) < size*9/10; count = max(count+1, count*size/len(content)) {
		for len(sent.Items) < count {
			sent.Items = append(sent.Items, item(len(sent.Items)))
		}
		content, _ = json.Marshal(sent)
		if indent != "" {
			content, _ = json.MarshalIndent(sent, "", indent)
		}
	}
	return httpBody{name, "application/json", content, func(r *http.Request) error { return json.NewDecoder(r.Body).Decode(new(order)) }}
}

type orderLine struct {
	SKU   string `json:"sku"`
	Count int    `json:"count"`
}

func orderLineOf(i int) orderLine { return orderLine{fmt.Sprint("A-", 1000+i), 1 + i%12} }

func smallObjects(name string, size int) httpBody { return jsonBody(name, size, "", orderLineOf) }

type customer struct {
	ID        int       `json:"id"`
	FirstName string    `json:"firstName"`
	LastName  string    `json:"lastName"`
	Email     string    `json:"email"`
	IsActive  bool      `json:"isActive"`
	Balance   float64   `json:"balance"`
	CreatedAt string    `json:"createdAt"`
	Tags      []string  `json:"tags"`
	LastOrder orderLine `json:"lastOrder"`
}

func customerOf(i int) customer {
	return customer{
		i, "Zoë", fmt.Sprint("Miller ", i), fmt.Sprint("zoe", i, "@example.com"), i%3 == 0,
		float64(i*137) / 100, "2026-03-14T09:26:53Z", []string{"retail", "newsletter"}, orderLineOf(i),
	}
}

func prose(size int) string {
	const line = "Please leave the \"fragile\" parcel at the café next door, if nobody is at home.\n"
	return strings.Repeat(line, size/len(line)+1)
}

func formBody(name string, fields, sizeOfEach int) httpBody {
	form := url.Values{}
	for i := range fields {
		form.Set(fmt.Sprint("field_", i), prose(sizeOfEach)[:sizeOfEach])
	}
	return httpBody{name, "application/x-www-form-urlencoded", []byte(form.Encode()), (*http.Request).ParseForm}
}

func uploadBody(name string, fields, fileSize int) httpBody {
	var content bytes.Buffer
	form := multipart.NewWriter(&content)
	for i := range fields {
		_ = form.WriteField(fmt.Sprint("field_", i), "a short value")
	}
	photo := make([]byte, fileSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(photo)
	file, _ := form.CreateFormFile("photo", "parcel.jpg")
	_, _ = file.Write(photo)
	_ = form.Close()
	return httpBody{name, form.FormDataContentType(), content.Bytes(), func(r *http.Request) error { return r.ParseMultipartForm(32 << 20) }}
}
