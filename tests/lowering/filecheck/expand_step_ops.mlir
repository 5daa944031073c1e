// CHECK-LABEL: @stored
// CHECK: torch.aten.index_put
// CHECK-NOT: store_pages
!k = !torch.vtensor<[1,2,3,8],f32>
!cache = !torch.vtensor<[4,2,2,16,8],f32>
!three = !torch.vtensor<[3],si32>
func.func @stored(%k: !k, %cache: !cache, %numbers: !three) -> !cache {
  %0 = torch.operator "torch.anychip.store_pages"(%k, %k, %cache, %numbers, %numbers, %numbers) : (!k, !k, !cache, !three, !three, !three) -> !cache
  return %0 : !cache
}

// -----

// CHECK-LABEL: @unpaged
// CHECK-NEXT: torch.constant.none
// CHECK-NEXT: "anychip.attention"
!k = !torch.vtensor<[1,2,3,8],f32>
func.func @unpaged(%k: !k) -> !k {
  %none = torch.constant.none
  %0 = torch.operator "anychip.attention"(%k, %k, %k, %none) : (!k, !k, !k, !torch.none) -> !k
  return %0 : !k
}
