//! The macros with which kinds are declared. `shoal-kinds` exports them.

use proc_macro::TokenStream;
use proc_macro2::TokenStream as Tokens;
use quote::{ToTokens, quote};
use syn::{Error, Expr, ExprTuple, ItemStruct, meta::ParseNestedMeta, parse_macro_input, parse_quote};

/// Derives `Default` and `Deserialize` for an object or a part of one, by the conventions of the API's JSON.
///
/// Names are in camel case, and a missing field has its default. The field `meta` is `metadata`, and an
/// `Option<Timestamp>` goes through `shoal_kinds::time`. A field may still have `#[serde(...)]` options of its own.
///
/// `derive(...)` names further traits. With `omit_none`, a field that is `None` is not written as `null`, but left out.
#[proc_macro_attribute]
pub fn api_struct(options: TokenStream, input: TokenStream) -> TokenStream {
    let (mut traits, mut omit_none) = (Tokens::new(), false);
    let parser = syn::meta::parser(|option| {
        match option.path.require_ident()?.to_string().as_str() {
            "derive" => traits = option.input.parse::<proc_macro2::Group>()?.stream(),
            "omit_none" => omit_none = true,
            _ => return Err(option.error("the options are `derive(...)` and `omit_none`")),
        }
        Ok(())
    });
    parse_macro_input!(options with parser);
    let mut input: ItemStruct = parse_macro_input!(input);
    for field in &mut input.fields {
        let field_type = field.ty.to_token_stream().to_string().replace(char::is_whitespace, "");
        if field.ident.as_ref().is_some_and(|name| name == "meta") {
            field.attrs.push(parse_quote!(#[serde(rename = "metadata")]));
        }
        if matches!(field_type.as_str(), "Option<Timestamp>" | "Option<jiff::Timestamp>") {
            field.attrs.push(parse_quote!(#[serde(with = "shoal_kinds::time")]));
        }
        if omit_none && field_type.starts_with("Option<") {
            field.attrs.push(parse_quote!(#[serde(skip_serializing_if = "Option::is_none")]));
        }
    }
    quote! { #[derive(Default, serde::Deserialize, #traits)] #[serde(default, rename_all = "camelCase")] #input }.into()
}

/// Implements `Object` for a struct that has a field `meta` or `metadata`.
///
/// `#[object(index = Self::terms)]` names the method that adds its index terms, if it has any of its own.
#[proc_macro_derive(Object, attributes(object))]
pub fn object(input: TokenStream) -> TokenStream {
    let input: ItemStruct = parse_macro_input!(input);
    let mut names = input.fields.iter().flat_map(|field| &field.ident);
    let Some(field) = names.find(|name| *name == "meta" || *name == "metadata") else {
        return Error::new_spanned(input.ident, "an object needs a field `meta`").into_compile_error().into();
    };
    let meta = quote! { fn meta(&self) -> &shoal_kinds::Meta { &self.#field } };
    implement(&input, quote!(Object), "object", meta, |option| {
        if !option.path.is_ident("index") {
            return Err(option.error("the only option is `index`"));
        }
        let index: Expr = option.value()?.parse()?;
        Ok(quote! { fn index(&self, terms: &mut Vec<shoal_kinds::Term>) { #index(self, terms) } })
    })
}

/// Implements `Resource` from `#[resource(...)]`, whose options are the trait's constants in lower case.
///
/// The kind is `namespaced(group, version, name, resource)`, `cluster_scoped(...)` likewise, or `kind = Pod::KIND`.
/// A constant that is a `bool` is set by its bare name: `optional`.
#[proc_macro_derive(Resource, attributes(resource))]
pub fn resource(input: TokenStream) -> TokenStream {
    implement(&parse_macro_input!(input), quote!(Resource), "resource", Tokens::new(), |option| {
        let name = option.path.require_ident()?;
        let value = || option.value()?.parse::<Expr>();
        Ok(match name.to_string().as_str() {
            "namespaced" | "cluster_scoped" => {
                let arguments: ExprTuple = option.input.parse()?;
                quote! { const KIND: &'static shoal_kinds::Kind = &shoal_kinds::Kind::#name #arguments; }
            }
            "kind" => value().map(|it| quote! { const KIND: &'static shoal_kinds::Kind = #it; })?,
            "older_versions" => value().map(|it| quote! { const OLDER_VERSIONS: &'static [&'static str] = #it; })?,
            "field_selector" => value().map(|it| quote! { const FIELD_SELECTOR: Option<&'static str> = Some(#it); })?,
            "labelled" => quote! { const LABELLED: bool = true; },
            "home_only" => quote! { const HOME_ONLY: bool = true; },
            "written_by_slots" => quote! { const WRITTEN_BY_SLOTS: bool = true; },
            "optional" => quote! { const OPTIONAL: bool = true; },
            _ => return Err(option.error("`Resource` has no such constant")),
        })
    })
}

/// An `impl` of the trait that holds `items`, and one more item for each option in the struct's `attribute`s.
fn implement(
    ItemStruct { ident, attrs, .. }: &ItemStruct,
    trait_name: Tokens,
    attribute: &str,
    mut items: Tokens,
    item_for: impl Fn(ParseNestedMeta) -> syn::Result<Tokens>,
) -> TokenStream {
    for options in attrs.iter().filter(|it| it.path().is_ident(attribute)) {
        if let Err(error) = options.parse_nested_meta(|option| item_for(option).map(|item| items.extend(item))) {
            return error.into_compile_error().into();
        }
    }
    quote! { impl shoal_kinds::#trait_name for #ident { #items } }.into()
}
